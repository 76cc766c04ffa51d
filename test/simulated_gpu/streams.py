"""Streams and events. Work runs in the thread that waits for it."""

import threading
from collections import deque
from contextlib import contextmanager
from functools import cache

import torch

from simulated_gpu.state import fault, plain_torch, process, setting, thread, use

_RUNNING = threading.RLock()  # Triton's interpreter has global state
_ALL = []


class Stream:
    """A stand-in for `torch.cuda.Stream`, whose queue runs only when something waits for it."""

    def __init__(self, device=None, priority=0):
        use(device)
        self.device = torch.device("cuda", process.index)
        self.cuda_stream = len(_ALL)
        self.queue = deque()
        self.clock_ms = 0.0
        _ALL.append(self)

    def drain(self, until=lambda: False):
        with plain_torch(), torch.inference_mode():
            while True:
                with _RUNNING:
                    if not self.queue or until():
                        return
                    self.queue.popleft()()

    def synchronize(self):
        wait("Stream.synchronize", self)

    def wait_event(self, event):
        self.queue.append(event.mark.reach)

    def wait_stream(self, other):
        self.queue.append(_Mark(other).reach)


class _Mark:
    """A place in a stream."""

    def __init__(self, stream):
        self.is_reached = False
        self.clock_ms = stream.clock_ms
        self._stream = stream
        stream.queue.append(lambda: setattr(self, "is_reached", True))

    def reach(self):
        self._stream.drain(lambda: self.is_reached)


class Event:
    """A stand-in for `torch.cuda.Event`."""

    def __init__(self, enable_timing=False, blocking=False):
        self.mark = None
        self._is_timed = enable_timing

    def record(self, stream=None):
        refuse_in_capture("Event.record")
        if stream is None:
            use()
        self.mark = _Mark(stream or current())

    def synchronize(self):
        announce_wait("Event.synchronize")
        if self.mark:
            self.mark.reach()

    def query(self):
        """The device gets there just after it is asked."""
        refuse_in_capture("Event.query")
        if self.mark is None or self.mark.is_reached:
            return True
        self.mark.reach()
        return False

    def elapsed_time(self, end):
        if not all(event._is_timed and event.mark and event.mark.is_reached for event in (self, end)):
            raise fault("elapsed_time needs two timed events that have completed.")
        return end.mark.clock_ms - self.mark.clock_ms


@cache
def default():
    return Stream(process.index)


def current(device=None):
    return thread.stream or default()


@contextmanager
def on_stream(stream):
    """Like torch's, it also makes the stream's GPU the current one."""
    with setting(thread, "stream", stream), setting(thread, "index", stream.device.index):
        yield


def launch(work, stand_in=None):
    """Queues `work`, or without values `stand_in`. A graph keeps both, since it may be replayed either way."""
    stream = current()
    if thread.capture is None:
        stream.clock_ms += 0.01
        if chosen := work if process.has_values else stand_in:
            stream.queue.append(chosen)
    elif stream is thread.capture.stream:
        thread.capture.nodes.append((work, stand_in))
    else:
        raise fault("A launch on another stream is not permitted during a capture.")


def refuse_in_capture(what):
    if thread.capture:
        raise fault(f"{what} is not permitted during a capture.")


def announce_wait(what):
    refuse_in_capture(what)
    if thread.check_wait:
        thread.check_wait(what)


def wait(what, stream=None):
    announce_wait(what)
    (stream or current()).drain()


def synchronize(device=None):
    use(device)
    announce_wait("torch.cuda.synchronize")
    drain_all()


def drain_all():
    for stream in list(_ALL):
        stream.drain()


def drop_all():
    for stream in _ALL:
        stream.queue.clear()


def set_sync_debug_mode(mode):
    """As in torch, a wait for an event is not seen."""

    def refuse(what):
        if what != "Event.synchronize":
            raise fault(f"{what} is a synchronizing CUDA operation.")

    thread.check_wait = refuse if mode in ("error", 2) else None


@contextmanager
def without_values():
    with setting(process, "has_values", False):
        yield
