"""A turn's bookkeeping: its clock, what it holds open, and its one record."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime

from guard.core.errors import InvalidRequest, Overloaded
from guard.core.request import ChatRequest
from guard.core.turn import TurnRecord

log = logging.getLogger(__name__)

Subscriber = Callable[[TurnRecord], None]


class Case:
    def __init__(self, request: ChatRequest, turn_id: str | None) -> None:
        self.record = TurnRecord(turn_id or uuid.uuid4().hex, datetime.now(UTC), request)
        self.resources = AsyncExitStack()
        # Work that goes on after the caller has its answer. The record waits for it.
        self.afterwards: Callable[[], Awaitable[None]] | None = None
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started


class Docket:
    """Opens cases, and sees that each is closed and published once, however it ends."""

    def __init__(self) -> None:
        self.subscribers: list[Subscriber] = []
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def open(self, request: ChatRequest, turn_id: str | None) -> AsyncIterator[Case]:
        case, accepted = Case(request, turn_id), True
        try:
            yield case
            case.record.status = "completed"
        except (InvalidRequest, Overloaded):
            accepted = False  # a refused request is no turn
            raise
        except Exception:
            case.record.status = "failed"
            raise
        finally:
            case.record.total_seconds = case.elapsed()
            # A task of its own, so that a second cancellation can't leave it half done.
            closing = asyncio.create_task(self._close(case, accepted))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
            if case.afterwards is None:
                await asyncio.shield(closing)

    async def settle(self) -> None:
        """Wait for the work that turns have left behind."""
        while self._closing:
            await asyncio.wait(self._closing)

    async def _close(self, case: Case, accepted: bool) -> None:
        try:
            async with case.resources:
                if case.afterwards:
                    await case.afterwards()
        except Exception:
            log.exception("closing a turn failed")
        for subscriber in self.subscribers if accepted else []:
            try:
                subscriber(case.record)
            except Exception:
                log.exception("a subscriber failed")
