import asyncio
import socket

import pytest
from distributed import Security
from tornado.iostream import IOStream, StreamClosedError

from distseg.runtime.distributed.tls_isolation import isolate_tls_errors


async def open_tls_pair(security):
    server, client = map(IOStream, socket.socketpair())
    return await asyncio.gather(
        server.start_tls(True, security.get_listen_args("scheduler")["ssl_context"]),
        client.start_tls(False, security.get_connection_args("client")["ssl_context"]),
    )


def test_a_broken_pipe_on_one_stream_leaves_another_stream_open():
    async def read_after_broken_pipe():
        security = Security.temporary()
        writer, lost_peer = await open_tls_pair(security)
        reader, live_peer = await open_tls_pair(security)
        lost_peer.close()
        with pytest.raises(StreamClosedError) as error:
            await writer.write(b"a")
        assert isinstance(error.value.real_error, BrokenPipeError)
        try:
            received = reader.read_bytes(1)  # No byte has arrived yet, so this read would block.
            await live_peer.write(b"b")
            return await received
        finally:
            reader.close()
            live_peer.close()

    isolate_tls_errors()
    assert asyncio.run(read_after_broken_pipe()) == b"b"
