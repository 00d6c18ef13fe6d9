"""A bounded queue in front of the engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from guard.core.errors import Overloaded


class Admission:
    def __init__(self, max_running: int, max_waiting: int) -> None:
        self.running = 0
        self.waiting = 0
        self.capacity = max_running + max_waiting
        self._slots = asyncio.Semaphore(max_running)
        self._idle = asyncio.Event()
        self._idle.set()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        if self.running + self.waiting >= self.capacity:
            raise Overloaded(f"{self.capacity} turns are running or waiting; try again shortly")
        self._count(waiting=1)
        try:
            await self._slots.acquire()
        except BaseException:
            self._count(waiting=-1)
            raise
        self._count(waiting=-1, running=1)
        try:
            yield
        finally:
            self._slots.release()
            self._count(running=-1)

    async def idle(self) -> None:
        await self._idle.wait()

    def _count(self, waiting: int = 0, running: int = 0) -> None:
        self.waiting += waiting
        self.running += running
        if self.waiting or self.running:
            self._idle.clear()
        else:
            self._idle.set()
