"""A blocking WSGI view asks a slow service five things at once, through `shardpool.run`."""

import asyncio
import socketserver
import threading
import time

from flask import Flask, request

import shardpool
from shardpool import AsyncPool
from shardpool.managers.streams import TCP

DELAY = 0.1


def create_app(pool):
    app = Flask(__name__)

    async def price(item):
        async with pool.acquire() as (reader, writer):
            writer.write(item.encode() + b"\n")
            return int(await reader.readline())

    async def prices(items):
        return await asyncio.gather(*map(price, items))

    @app.get("/prices")
    def view():
        items = request.args["items"].split()
        return dict(zip(items, shardpool.run(prices(items), timeout=5), strict=True))

    return app


class PriceService(socketserver.StreamRequestHandler):
    """Charges by the letter, and takes its time."""

    def handle(self):
        for line in self.rfile:
            time.sleep(DELAY)
            self.wfile.write(b"%d\n" % len(line.strip()))


def main():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), PriceService) as service:
        threading.Thread(target=service.serve_forever, args=[0.01], daemon=True).start()
        pool = AsyncPool(TCP(*service.server_address), max_total=10)
        try:
            client = create_app(pool).test_client()
            for _ in range(2):
                began = time.perf_counter()
                print(client.get("/prices?items=fig+plum+apple+banana+apricot").json)
                print(f"took {time.perf_counter() - began:.2f} s; one by one, {5 * DELAY:.2f} s")
            metrics = pool.metrics()
            print(f"{metrics.acquires} queries over {metrics.created} connections")
        finally:
            shardpool.run(pool.close(wait=5))
            service.shutdown()


if __name__ == "__main__":
    main()
