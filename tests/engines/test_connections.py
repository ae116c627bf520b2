"""The connection pool, against a scripted server that misbehaves in ways that TorchServe rarely shows on demand."""

import asyncio

import pytest
import uvloop

from envelopes._engine.errors import Refusal
from envelopes._engine.torchserve.connections import Connections

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
HANG_UP = None


def run(script, scenario):
    """Each request gets the next list of pieces in `script`. Returns the result, and how many connections were made."""
    writers = []

    async def answer(reader, writer):
        writers.append(writer)
        while await reader.read(1000):
            for piece in script.pop(0):
                if piece is HANG_UP:
                    return writer.close()
                writer.write(piece)
                await asyncio.sleep(0.001)

    async def main():
        server = await asyncio.start_server(answer, "127.0.0.1", 0)
        connections = Connections(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        try:
            return await scenario(lambda patience=30: connections.request("POST", "/", [], [b"x"], patience)), len(
                writers
            )
        finally:
            await connections.close()
            for opened in (server, *writers):
                opened.close()

    return uvloop.run(main())


async def read_all(chunks):
    found = []
    while (chunk := await chunks.read()) is not None:
        found.append(chunk)
    return found


async def twice(request):
    await request()
    await asyncio.sleep(0.1)
    return (await request()).body


@pytest.mark.parametrize(
    ("first", "connections"),
    [
        ([bytes([byte]) for byte in OK], 1),
        ([OK, HANG_UP], 2),
        ([OK.replace(b"200", b"400")], 2),
        ([OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")], 2),
        ([OK, OK.replace(b"ok", b"no")], 2),  # an answer that nobody asked for
        ([CHUNKED, b"2\r\nno\r\n0\r\n\r\n"], 2),  # a stream that nobody read
    ],
)
def test_a_connection_is_used_again_only_if_it_is_clean(first, connections):
    assert run([first, [OK]], twice) == (b"ok", connections)


@pytest.mark.parametrize(("pieces", "status"), [([OK[:-1], HANG_UP], 503), ([b"nonsense"], 502), ([], 504)])
def test_a_broken_answer_is_a_refusal(pieces, status):
    with pytest.raises(Refusal) as caught:
        run([pieces], lambda request: request(30 if pieces else 0.05))
    assert caught.value.status == status


def test_chunks_keep_their_bounds_however_they_arrive():
    async def read_late(request):
        answer = await request()
        await asyncio.sleep(0.1)  # long enough for reading to be paused
        return await read_all(answer.chunks), (await request()).body

    script = [[CHUNKED + b"4\r\nab", b"cd\r\n", b"1\r\ne\r\n" * 200, b"0\r\n\r\n"], [OK]]
    assert run(script, read_late) == (([b"abcd", *[b"e"] * 200], b"ok"), 1)


def test_a_stream_that_breaks_off_is_not_taken_for_whole():
    async def read(request):
        return await read_all((await request()).chunks)

    with pytest.raises(Refusal):
        run([[CHUNKED, b"1\r\na\r\n", HANG_UP]], read)
