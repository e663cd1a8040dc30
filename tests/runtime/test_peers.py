"""Processes that ask each other a question."""

import asyncio
import errno
import os
import socket

from shardpool._runtime import addresses, peers


def test_a_listener_with_no_descriptor_waits_and_then_answers(monkeypatch):
    prefix, accept, turns = os.urandom(8).hex(), socket.socket.accept, []

    async def answer(question):
        return question * 2

    def no_descriptor(sock):
        turns.append(sock)
        raise OSError(errno.EMFILE, "Too many open files")

    async def main():
        loop, listener = asyncio.get_running_loop(), peers.Listener(prefix)
        listener.serve((), answer)
        [name] = [each for each in addresses.names() if each.startswith(prefix)]
        monkeypatch.setattr(socket.socket, "accept", no_descriptor)
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(addresses.address(name))
            line.send(b"q")
            line.setblocking(False)
            for _ in range(50):
                await asyncio.sleep(0)
            assert 1 <= len(turns) < 25
            monkeypatch.setattr(socket.socket, "accept", accept)
            assert await loop.sock_recv(line, 2) == b"qq"
        listener.close()

    asyncio.run(main())
