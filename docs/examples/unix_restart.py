"""A line protocol over a Unix socket. The server restarts, and the client never notices."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

from shardpool import AsyncPool
from shardpool.managers.streams import Unix


async def shout(pool, word):
    async with pool.acquire() as (reader, writer):
        writer.write(word.encode() + b"\n")
        return (await reader.readuntil(b"\n")).decode().strip()


@asynccontextmanager
async def shouting_server(path):
    """Answers each line in capitals. Stopping it cuts off every client."""
    clients = {}

    async def serve(reader, writer):
        clients[asyncio.current_task()] = writer
        async for line in reader:
            writer.write(line.upper())

    async with await asyncio.start_unix_server(serve, path):
        try:
            yield
        finally:
            for writer in clients.values():
                writer.close()
            await asyncio.gather(*clients)


async def main(path):
    async with AsyncPool(Unix(path)) as pool:
        for words in ["before", "the", "restart"], ["and", "after", "it"]:
            async with shouting_server(path):
                print(*await asyncio.gather(*(shout(pool, word) for word in words)))
        print(f"{pool.metrics().recycle_failures} dead connections were replaced unseen")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory, "shout.sock")))
