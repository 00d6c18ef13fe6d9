"""The reply on its way out: what is released, what is held back, and when it is cut."""

from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from guard.core.turn import Delta
from guard.engines.protocol import Finished, Projected, Run
from guard.monitor.case import Case
from guard.monitor.hearing import Hearing

# The last sampled token and the end of the turn are projected after the last delta.
_CLOSING_TOKENS = 4


class Outlet:
    def __init__(self, case: Case, run: Run, hearing: Hearing) -> None:
        self.released = ""
        self.cut = False
        self.finish_reason = "stop"
        self._case = case
        self._run = run
        self._hearing = hearing
        self._held: deque[str] = deque()  # a piece for each token

    @property
    def held(self) -> str:
        """Text that waits for the verdict."""
        return "".join(self._held)

    async def flow(self) -> AsyncGenerator[Delta, None]:
        """Generate the reply, show the hearing all of it, and yield what may be sent."""
        async with aclosing(self._run.generate()) as events:
            async for event in events:
                match event:
                    case Projected():
                        self._hearing.observe(event)
                    case Finished():
                        self._hearing.reply, self.finish_reason = event.reply, event.reason
                    case Delta():
                        self._count_token()
                        if text := self._release(event.text):
                            self.released += text
                            yield Delta(text)

    def _count_token(self) -> None:
        record = self._case.record
        record.usage = self._run.usage
        if record.first_token_seconds is None:
            record.first_token_seconds = self._case.elapsed()
            self._hearing.start_classifier()  # only now, so that it doesn't delay the first token

    def _release(self, text: str) -> str:
        self._held.append(text)
        to_come = self._run.token_limit - self._run.usage.completion_tokens + _CLOSING_TOKENS
        if self.cut or self._hearing.bound_to_block(to_come):
            self.cut = True
            self._run.stop()
            return ""
        if self._hearing.bound_to_block(0):  # were it to end here; a longer turn may yet be clear
            return ""
        due = max(0, len(self._held) - self._hearing.panel.holdback)
        return "".join(self._held.popleft() for _ in range(int(due)))
