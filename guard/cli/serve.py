"""`guard serve`"""

import asyncio
import os
import sys
from collections.abc import Callable

from guard.cli.flags import with_settings
from guard.core.config import ServeSettings


@with_settings(ServeSettings)
def command(settings: ServeSettings, reread: Callable[[], ServeSettings]) -> None:
    """Run the sidecar: gRPC, OpenAI's HTTP protocol and /metrics."""
    # gRPC's core would write unstructured lines into the log. It reads this on import.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    from guard.serve.logs import start_logging
    from guard.serve.sidecar import serve

    start_logging()
    if sys.stderr.isatty():
        print(f"loading {settings.model} ...", file=sys.stderr)
    asyncio.run(serve(settings, reread))
