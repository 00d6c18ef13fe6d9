"""The peak resident memory of a process while something runs."""

from contextlib import suppress
from threading import Event, Thread
from typing import Self

import psutil

_INTERVAL = 0.1  # seconds


class MemoryWatch:
    """`peak` is in bytes, with the process's children. It stays None when there is no process."""

    def __init__(self, pid: int | None) -> None:
        self.peak: int | None = None
        parent = psutil.Process(pid) if pid else None
        self._processes = [parent, *parent.children(recursive=True)] if parent else []
        self._over = Event()
        self._thread = Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def _watch(self) -> None:
        over = not self._processes
        while not over:
            over = self._over.wait(_INTERVAL)
            with suppress(psutil.NoSuchProcess):
                resident = sum(process.memory_info().rss for process in self._processes)
                self.peak = max(self.peak or 0, resident)
