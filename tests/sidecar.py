"""The real `guard serve`, as a subprocess on free loopback ports.

with run_sidecar("--model", tiny_model, "--bundle", tiny_bundle) as sidecar:
    sidecar.openai().chat.completions.create(model="any", messages=[...])
    sidecar.client().chat("Hello")
    assert sidecar.scrape().total("guard_turns_total", status="completed") == 2
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from guard.client import Client

# Later flags win, so a test may override any of these.
DEFAULT_FLAGS = ("--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0", "--audit-interval", "0")


def eventually(condition, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def series(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        """The sum of the series that have these labels. There must be some."""
        series = self.series(name, **labels)
        assert series, f"no series of {name} has {labels}"
        return sum(sample.value for sample in series)


class Doors:
    """Clients for a running sidecar. `http` and `metrics` are base URLs, `grpc` is HOST:PORT."""

    def __init__(self, summary, resources):
        self.http, self.grpc = summary["http"], summary["grpc"]
        self.metrics = summary.get("metrics") or self.http
        self._resources = resources
        self.web = resources.enter_context(httpx.Client(base_url=self.http, timeout=120))

    def openai(self, **options):
        defaults = {"base_url": f"{self.http}/v1", "api_key": "none", "max_retries": 0}
        return self._resources.enter_context(openai.OpenAI(**defaults | options))

    def client(self, **options):
        return self._resources.enter_context(Client(self.grpc, **options))

    def scrape(self):
        return Scrape(self.web.get(f"{self.metrics}/metrics").raise_for_status().text)


class SidecarProcess(Doors):
    def __init__(self, process, folder, resources):
        self.process = process
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        eventually(lambda: self.logged("ready") or process.poll() is not None, seconds=400)
        assert self.logged("ready"), f"guard serve exited:\n{self.stderr.read_text()}"
        super().__init__(self.logged("ready")[0], resources)

    def logged(self, beginning=""):
        """The entries of the server's log whose message begins so."""
        *lines, _unfinished = self.stderr.read_text().split("\n")
        entries = [json.loads(line) for line in lines if line.startswith('{"time"')]
        return [entry for entry in entries if entry["message"].startswith(beginning)]


def serve_command(*flags, python=sys.executable):
    return [str(word) for word in (python, "-m", "guard", "serve", *DEFAULT_FLAGS, *flags)]


@contextmanager
def run_sidecar(*flags, env=None, python=sys.executable):
    """Ready on entry, stopped on exit. The audit is off unless `--audit-interval` is given."""
    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        process = subprocess.Popen(
            serve_command(*flags, python=python),
            stdout=resources.enter_context((folder / "stdout").open("wb")),
            stderr=resources.enter_context((folder / "stderr").open("wb")),
            env=os.environ | (env or {}),
        )
        resources.callback(_stop, process)
        yield SidecarProcess(process, folder, resources)


def _stop(process):
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise
