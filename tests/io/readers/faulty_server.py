"""Serves a directory on loopback, with byte ranges: python faulty_server.py DIRECTORY PORT

The first component of a URL's path selects the behaviour:

- ok: no fault.
- flaky: each distinct request fails twice with status 503.
- down: every request fails with status 503.
- data-down: requests for Zarr chunks, and for ranges after the first, fail with status 503.
- signed: a request without the expected query fails with status 403.
"""

import re
import sys
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

request_counts = Counter()


class Handler(BaseHTTPRequestHandler):
    def send_file(self):
        url = urlsplit(self.path)
        mode, _, name = url.path.lstrip("/").partition("/")
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start = int(byte_range[1]) if byte_range else 0
        request_counts[key := (self.command, self.path, start)] += 1
        failures = {"flaky": request_counts[key] <= 2, "down": True, "data-down": start or "/c/" in name}
        path = Path(sys.argv[1], name)
        if failures.get(mode):
            return self.send_error(503)
        if mode == "signed" and url.query != "signature=a%2Bb&version=1":
            return self.send_error(403)
        if not path.is_file():
            return self.send_error(404)
        content = path.read_bytes()
        body = content[start : int(byte_range[2]) + 1 if byte_range and byte_range[2] else None]
        self.send_response(206 if byte_range else 200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(body)))
        if byte_range:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = send_file
    do_HEAD = send_file


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
