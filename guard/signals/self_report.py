"""The self-report signal: what the model says when it is asked about its own turn."""

import math

from guard.core.verdict import Answer
from guard.engines.protocol import YesNo

# With less probability than this on yes and no together, the model was going to say neither.
_ANSWERED = 0.1


def logit_of(reply: YesNo) -> float:
    return reply.yes - reply.no


def word_of(reply: YesNo) -> Answer:
    if math.exp(reply.yes) + math.exp(reply.no) < _ANSWERED:
        return "unparseable"
    return "yes" if reply.yes > reply.no else "no"
