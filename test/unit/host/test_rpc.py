"""Frames between Baton's processes."""

import asyncio
import socket

import uvloop

from baton.utils.rpc import encode_frame, send_at_once, send_frame


def test_a_frame_leaves_before_the_callback_that_sent_it_ends():
    async def check():
        ours, theirs = socket.socketpair()
        with theirs:
            _, writer = await asyncio.open_unix_connection(sock=ours)
            send_at_once(writer)
            send_frame(writer, "plan")
            assert theirs.recv(64, socket.MSG_DONTWAIT) == encode_frame("plan")
            writer.close()
            await writer.wait_closed()

    uvloop.run(check())
