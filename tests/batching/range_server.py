"""Serves the working directory on loopback, with byte ranges and Last-Modified. It prints its port."""

from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class RangeRequestHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if not (path.is_file() and "Range" in self.headers):
            return super().do_GET()
        start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = path.read_bytes()[start : end + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{path.stat().st_size}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler)
    print(server.server_port, flush=True)
    server.serve_forever()
