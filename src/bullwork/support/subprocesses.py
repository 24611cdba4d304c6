"""Python child processes that cannot outlive their parent, with typed messages to and from them.

The supervisor and the process executor both use these.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from bullwork.support.forks import take_signal
from bullwork.support.messages import HEADER, Inbox, framed

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

# The sockets and pipes between parent and child. A forked process closes its copies, which would otherwise keep them
# open and so hide the death of the process that they belong to.
_private: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_private() -> None:
    for end in list(_private):
        end.close()


os.register_at_fork(after_in_child=_close_private)


def interpreter_flags(command: Sequence[str]) -> list[str]:
    """The options of Python's own in its command line, such as -O or -X dev, that a child should have too."""
    flags, words = [], iter(command)
    for word in words:
        if word == "--check-hash-based-pycs":
            flags += [word, next(words)]
            continue
        if not (option := re.fullmatch(r"-(?=.)([bBdEiIOPqRsSuvx]*)(?:([WXcm])(.*))?", word, re.DOTALL)):
            break
        switches, takes_value, value = option.groups()
        # -i would leave a prompt open, and -x is about the parent's script.
        flags += [f"-{switch}" for switch in switches if switch not in "ix"]
        if takes_value in ("c", "m"):
            break
        if takes_value:
            flags += [f"-{takes_value}", value or next(words)]
    return flags


class Subprocess:
    """A child that runs `python -m module`, as its parent sees it. Put no secret in `arguments`, as `ps` shows them.

    Messages go through a socket. The *lifeline* is a pipe that carries nothing. It closes when the parent dies, which
    kills the child.
    """

    def __init__(self, module: str, *arguments: str, own_session: bool = False, pass_fds: Sequence[int] = ()) -> None:
        self.socket, their_socket = socket.socketpair()
        try:
            their_lifeline, lifeline = os.pipe()
        except OSError:
            self.socket.close()
            their_socket.close()
            raise
        self._lifeline = open(lifeline, "wb", buffering=0)  # noqa: SIM115
        _private.update((self.socket, self._lifeline))
        flags = interpreter_flags(sys.orig_argv[1:])
        # Otherwise a file of the user's, such as queue.py, could take the place of a module that we import.
        if Path(__file__).parents[2] != Path.cwd():
            flags.append("-P")
        ends = (their_socket.fileno(), their_lifeline)
        # The child inherits the mask, so a Ctrl-C waits until it is ready for one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-m", module, *arguments, *map(str, ends)],
                stdin=subprocess.DEVNULL if own_session else None,
                pass_fds=(*ends, *pass_fds),
                start_new_session=own_session,
            )
        except BaseException:
            self._close_ends()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            their_socket.close()
            os.close(their_lifeline)
        self.socket.setblocking(False)
        self.pid = self._process.pid
        self._inbox = Inbox(self.socket)
        self._exit_check: asyncio.TimerHandle | None = None
        self._was_send_refused = False

    @property
    def left_unread(self) -> bool:
        """Whether it ended without reading all that it was sent. Systems other than Linux may not report this."""
        return self._was_send_refused or self._inbox.was_reset

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal; None while it runs."""
        return self._process.poll()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    async def send(self, message: object) -> None:
        """A child that has died is noticed by `receive`, not here."""
        try:
            await asyncio.get_running_loop().sock_sendall(self.socket, framed(message))
        except OSError:
            self._was_send_refused = True

    async def receive(self, decoder: msgspec.msgpack.Decoder[T]) -> T | None:
        """The next message, or None once the child has ended and all that it sent has been read."""
        if self._exit_check is None:
            self._check_for_exit()
        if (message := await self._inbox.receive(decoder)) is None:
            await self.wait()
        return message

    async def wait(self) -> int:
        pause = 0.001
        while (code := self.exit_code) is None:
            await asyncio.sleep(pause := min(2 * pause, 0.05))
        return code

    def hang_up(self) -> None:
        """The child's `receive` returns None from now on. It can still send."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self._exit_check is not None:
            self._exit_check.cancel()
        self._inbox.stop_watching()
        self._close_ends()

    def _close_ends(self) -> None:
        self.socket.close()
        self._lifeline.close()

    def _check_for_exit(self) -> None:
        """Checks every second, since a process that C code forked may keep the socket open after the child's death."""
        if self.exit_code is not None:
            self._inbox.note_sender_gone()
        self._exit_check = asyncio.get_running_loop().call_later(1, self._check_for_exit)


class Parent:
    """The parent, as the child of a `Subprocess` sees it.

    Once this is made, the child dies when its parent does. If the child leads a process group, so does that group.
    """

    def __init__(self) -> None:
        channel, lifeline = map(int, sys.argv[-2:])
        del sys.argv[-2:]
        os.set_inheritable(channel, False)
        os.set_inheritable(lifeline, False)
        self.socket = socket.socket(fileno=channel)
        self.socket.setblocking(True)
        _private.add(self.socket)
        self._sending = threading.Lock()
        _die_when_closed(lifeline)

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self.socket.sendall(framed(message))

    def receive(self, decoder: msgspec.msgpack.Decoder[T]) -> T | None:
        """Blocks. None when the parent has hung up."""
        payload = self._read(int.from_bytes(self._read(HEADER)))
        return decoder.decode(payload) if payload else None

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        with suppress(ConnectionError):
            while len(data) < size and (chunk := self.socket.recv(min(size - len(data), 1 << 20))):
                data += chunk
        return data if len(data) == size else bytearray()


def _die_when_closed(lifeline: int) -> None:
    victim = -os.getpid() if os.getpgrp() == os.getpid() else os.getpid()
    if sys.platform == "linux":
        # The kernel itself sends the signal, so it works while a C call holds the GIL. Unlike a
        # parent-death signal it reaches a whole group, and is not tied to the thread that started us.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, victim)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    # For other systems, and for a parent that died before the lines above.
    def watch() -> None:
        os.read(lifeline, 1)
        os.kill(victim, signal.SIGKILL)

    threading.Thread(target=watch, name="bullwork-lifeline", daemon=True).start()


def on_stop_signals(handler: Callable[[], object] | None) -> None:
    """Unblocks SIGTERM and SIGINT, and has them call `handler`. With None they end the process.

    A forked child does not inherit the handler.
    """
    for number in STOP_SIGNALS:
        take_signal(number, signal.SIG_DFL if handler is None else lambda *_: handler())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def describe_exit(code: int) -> str:
    """Completes "The process ..."."""
    if code >= 0:
        return f"exited with code {code}"
    if -code == signal.SIGKILL:
        return "was killed by SIGKILL, which is also how the system ends a process when memory runs out"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)})"


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limits:
        quota, period = map(int, limits.read().split())
        cores = min(cores, -(-quota // period))
    return cores
