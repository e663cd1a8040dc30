"""A loopback proxy that stands for the network between a pool and its server."""

import asyncio
import socket
import struct
import threading

from tests.integration.servers import HOST


class Proxy:
    """Forwards `port` to a server on this machine, until told to misbehave.

    All state belongs to the proxy's own loop thread. Other threads only read `sent`.
    """

    def __init__(self, server_port):
        self._server_port = server_port
        self._clients = []
        self._writers = []
        self._flowing = asyncio.Event()
        self._flowing.set()
        self.sent = 0
        """Bytes received from clients."""

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listener = self._await(asyncio.start_server(self._serve, HOST, 0))
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *exc_info):
        self._await(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def silence(self):
        """Go on accepting connections, but hold back every byte and every close."""
        self._call(self._flowing.clear)

    def resume(self):
        self._call(self._flowing.set)

    def inject(self, data):
        """Send the newest client `data`, as if from the server."""
        self._call(lambda: self._clients[-1].write(data))

    def hang_up(self):
        """Send the newest client a FIN."""
        self._call(lambda: self._clients[-1].write_eof())

    def reset(self):
        """Send the newest client an RST."""

        def abort():
            sock = self._clients[-1].get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._clients[-1].transport.abort()

        self._call(abort)

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _call(self, function):
        async def call():
            function()

        self._await(call())

    async def _serve(self, from_client, to_client):
        self._clients.append(to_client)
        self._writers.append(to_client)
        try:
            from_server, to_server = await asyncio.open_connection(HOST, self._server_port)
        except OSError:
            to_client.close()
            return
        self._writers.append(to_server)
        await asyncio.gather(
            self._copy(from_client, to_server, counted=True), self._copy(from_server, to_client)
        )

    async def _copy(self, reader, writer, counted=False):
        try:
            while data := await reader.read(65536):
                if counted:
                    self.sent += len(data)
                await self._flowing.wait()
                if not writer.is_closing():
                    writer.write(data)
        except OSError:
            pass
        await self._flowing.wait()
        writer.close()

    async def _shut_down(self):
        self._listener.close()
        self._flowing.set()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for writer in self._writers:
                writer.transport.abort()
            await asyncio.wait(tasks, timeout=0.05)
        # Collects the resets, which asyncio would log as never retrieved.
        await asyncio.gather(*(w.wait_closed() for w in self._writers), return_exceptions=True)
