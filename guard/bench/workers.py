"""Where jobs run: in this process, or on a Ray cluster."""

import importlib
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from guard.bench.paper import Job, Json, Paper, Run, Worker
from guard.core.errors import GuardError

PAPERS = ("owmi", "concepts", "preferences", "self-prediction")


def paper_named(name: str) -> Paper[Any, Any]:
    if name not in PAPERS:
        raise GuardError(f"no benchmark {name!r}; choose from {', '.join(PAPERS)}")
    paper: Paper[Any, Any] = importlib.import_module(f"guard.bench.{name.replace('-', '_')}").paper
    return paper


@dataclass(frozen=True)
class Outcome:
    trials: list[Json]
    seconds: float
    cpu_seconds: float


Pool = Callable[[Sequence[Job]], Iterator[Outcome]]  # outcomes come in the order of the jobs


class _TimedWorker:
    def __init__(self, name: str, run: Run[Any], start_in: Path | None = None) -> None:
        if start_in and start_in.is_dir():  # so that relative paths mean what the user meant
            os.chdir(start_in)
        self._name, self._run = name, run
        self._worker: Worker | None = None

    def work(self, job: Job) -> Outcome:
        # Loaded here, since Ray reports an error in a constructor only as a dead actor.
        self._worker = self._worker or paper_named(self._name).worker(self._run)
        started, cpu_started = time.monotonic(), time.process_time()
        try:
            trials = [t.model_dump(mode="json", exclude_unset=True) for t in self._worker(job)]
        except ValidationError as error:
            if error.errors()[0]["type"] != "finite_number":
                raise
            raise GuardError(
                f"the activations overflowed in job {job.key}; weaken the edit or the training"
            ) from None
        return Outcome(trials, time.monotonic() - started, time.process_time() - cpu_started)


@contextmanager
def local_pool(name: str, run: Run[Any]) -> Iterator[Pool]:
    worker = _TimedWorker(name, run)
    yield lambda jobs: map(worker.work, jobs)


@contextmanager
def ray_pool(name: str, run: Run[Any], address: str) -> Iterator[Pool]:
    """One copy of the model for each GPU, or else for each `threads` CPUs (by default, 1)."""
    try:
        import ray
        from ray.util import ActorPool
    except ImportError:
        raise GuardError("--ray needs the extra: pip install 'introspection-guard[ray]'") from None
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise GuardError(f"can't join the Ray cluster at {address}: {error}") from None
    try:
        resources, threads = ray.cluster_resources(), run.settings.threads or 1
        gpus = 0 if run.settings.device == "cpu" else int(resources.get("GPU", 0))
        count = gpus or int(resources.get("CPU", 0)) // threads
        if not count:
            raise GuardError(f"the Ray cluster at {address} has no {threads} CPUs for a worker")
        needs = {"num_gpus": 1} if gpus else {"num_cpus": threads}
        remote = ray.remote(**needs)(_TimedWorker)
        actors = ActorPool([remote.remote(name, run, Path.cwd()) for _ in range(count)])
        yield lambda jobs: actors.map(lambda actor, job: actor.work.remote(job), jobs)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, GuardError):
            raise GuardError(str(cause)) from None
        if cause is not None:
            raise
        raise GuardError(f"Ray lost a worker; run again to resume ({error})") from None
    finally:
        ray.shutdown()


def check_cluster(address: str) -> None:
    """Ray itself would retry a mistyped address for minutes, or start a cluster of its own."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdecimal()):
        raise GuardError(f"--ray {address!r} is not HOST:PORT or auto; start a cluster first")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise GuardError(f"no Ray cluster answers at {address}: {error}") from None
