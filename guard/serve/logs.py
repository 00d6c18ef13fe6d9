"""The server's own log, on standard error: a JSON object a line, or plain lines on a terminal."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter() if sys.stderr.isatty() else JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("guard").setLevel(logging.INFO)
    logging.captureWarnings(True)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(head | {"message": record.getMessage()} | _details(record), default=str)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        details = "".join(f"\n  {name}: {value}" for name, value in _details(record).items())
        return f"{record.levelname.lower()}: {record.getMessage()}{details}"


def _details(record: logging.LogRecord) -> dict[str, Any]:
    details = {k: v for k, v in vars(record).items() if k not in _STANDARD and v is not None}
    if record.exc_info and record.exc_info[1]:
        details["error"] = _without_words(record.exc_info[1])
    return details


def _without_words(error: BaseException) -> dict[str, Any]:
    """An error's type and place. Its message is left out, since that may quote a user."""
    frames = traceback.extract_tb(error.__traceback__)
    described: dict[str, Any] = {
        "type": type(error).__name__,
        "stack": [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames],
    }
    return described | ({"cause": _without_words(error.__cause__)} if error.__cause__ else {})
