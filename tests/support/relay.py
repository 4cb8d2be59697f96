"""A program that passes connections between a loopback port and a Unix socket, in either direction."""

import asyncio
import sys
from contextlib import closing, suppress
from functools import partial


async def pump(reader, writer):
    with suppress(OSError), closing(writer):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()


async def relay(target, reader, writer):
    with suppress(OSError), closing(writer):
        is_port = target.isdigit()
        opening = (
            asyncio.open_connection("127.0.0.1", target) if is_port else asyncio.open_unix_connection(target)
        )
        far_reader, far_writer = await opening
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))


async def main(source, target):
    if source.isdigit():
        server = await asyncio.start_server(partial(relay, target), "127.0.0.1", source)
    else:
        server = await asyncio.start_unix_server(partial(relay, target), source)
    print("relaying from", server.sockets[0].getsockname(), flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
