"""Holding a kernel, and whatever it starts, to a time and an amount of memory."""

import contextlib
import math
import os
import signal
import threading
import time
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.05
_POLLS_FOR_CHILDREN = 10  # looking for them reads every process of the machine


class Limits(NamedTuple):
    """Times are by the wall clock. Memory is what is resident, over all the submission's processes."""

    seconds: float
    cell_seconds: float
    memory_mib: int


class Watchdog:
    """Kills the processes when `deadline` or the memory is passed, when `stop` is set, or when it is closed."""

    def __init__(self, pid: int, memory_mib: int, stop: threading.Event) -> None:
        self.deadline, self.passed = math.inf, ""  # then "time" or "memory"
        self._root, self._bytes, self._stop = psutil.Process(pid), memory_mib << 20, stop
        self._processes, self._closed = {self._root}, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """No process is left afterwards, unless it detached itself before it was seen."""
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        polls = 0
        while not (self.passed or self._closed.wait(_POLL_SECONDS) or self._stop.is_set()):
            if (polls := polls + 1) % _POLLS_FOR_CHILDREN == 0:
                self._find_children()
            if time.monotonic() > self.deadline:
                self.passed = "time"
            elif sum(map(_resident, self._processes)) > self._bytes:
                self.passed = "memory"
        self._find_children()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._root.pid, signal.SIGKILL)  # a kernel leads a group of its own
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _find_children(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._processes.update(self._root.children(recursive=True))


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0
