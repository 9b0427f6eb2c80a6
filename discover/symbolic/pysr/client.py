"""The parent's side of the worker process. One worker serves every search, since Julia is slow to start."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import re
import selectors
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from discover.symbolic.pysr.installation import Installation, require_installation
from dynamics.errors import FitError

_SCRIPT = Path(__file__).with_name("worker.py")
# Serial searches gain nothing from more threads, which would only compete with the engines.
_ONE_THREAD = dict.fromkeys(["PYTHON_JULIACALL_THREADS", "JULIA_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


class Worker:
    """A running worker. Any failure, time-out or interruption while waiting for it ends its whole process group."""

    def __init__(self, installation: Installation, *, download: bool = False) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="ratelaw-pysr-"))
        self.version: str | None = None
        self.closed = False
        self._advice = "" if download else f" {installation.repair}"
        self._owner = os.getpid()
        (jobs, self._jobs), (self._replies, replies), (lifeline, self._lifeline) = os.pipe(), os.pipe(), os.pipe()
        child_pipes = (jobs, replies, lifeline)
        arguments = [str(_SCRIPT), str(self.directory), *map(str, child_pipes), *["--download"] * download]
        with (self.directory / "log").open("wb") as log:
            self.process = subprocess.Popen(
                # Through exec, a Python that can no longer start is one more worker that dies with a message.
                ["/bin/sh", "-c", 'exec "$@"', "sh", *installation.command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=os.environ | installation.variables | _ONE_THREAD,
                pass_fds=child_pipes,
                start_new_session=True,
            )
        for pipe in child_pipes:
            os.close(pipe)
        atexit.register(self.close)

    @property
    def usable(self) -> bool:
        return not self.closed and self._owner == os.getpid() and self.process.poll() is None

    def wait_until_ready(self, seconds: float) -> str:
        """PySR's version, once Julia has compiled the search."""
        self.version = self.version or self._send_job(None, seconds)["version"]
        return str(self.version)

    def search(self, job: dict[str, Any], seconds: float) -> list[dict[str, Any]]:
        """The front, for a worker that is ready."""
        return list(self._send_job(job, seconds)["front"])

    def close(self) -> None:
        if self.closed or self._owner != os.getpid():  # a forked child leaves its parent's worker alone
            return
        self.closed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for pipe in (self._jobs, self._replies, self._lifeline):
            os.close(pipe)
        shutil.rmtree(self.directory, ignore_errors=True)
        atexit.unregister(self.close)

    def _send_job(self, job: dict[str, Any] | None, seconds: float) -> Any:
        try:
            if job is not None:
                # Through a file, because a large write to the pipe could block past any deadline.
                (self.directory / "job.json").write_text(json.dumps(job), encoding="utf-8")
                with contextlib.suppress(BrokenPipeError):  # reading then reports why the worker died
                    os.write(self._jobs, b"job.json\n")
            return json.loads(self._read_line(seconds))
        except BaseException:
            self.close()
            raise

    def _read_line(self, seconds: float) -> bytes:
        deadline, line = time.monotonic() + seconds, b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            while not line.endswith(b"\n"):
                if not selector.select(deadline - time.monotonic()):
                    activity = "answer" if self.version else "start"
                    raise FitError(f"PySR did not {activity} within {max(seconds, 0):.0f} s, and was stopped.")
                if not (part := os.read(self._replies, 1 << 16)):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self.process.wait(5)  # the pipe closes before the traceback is written
                    log = (self.directory / "log").read_text(encoding="utf-8", errors="replace")
                    raise FitError(f"PySR stopped unexpectedly. {summarize_errors(log)}{self._advice}")
                line += part
        return line


def summarize_errors(output: str) -> str:
    """Return the first error and the last, which may only wrap it. Julia's output ends with a stack trace."""
    lines = [line.strip()[:400] for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"(ERROR|JULIA|caused by|[\w.]*(Error|Exception))\b", line)] or lines[
        -1:
    ]
    summary = " ... ".join(dict.fromkeys(errors[:1] + errors[-1:]))
    return f'It said: "{summary}".' if summary else "It left no message."


turn = threading.RLock()
"""Held by the thread that is talking to the shared worker."""
_shared: Worker | None = None


def start() -> Worker:
    """Start the shared worker unless it is running, and return at once: Julia compiles in the background."""
    global _shared
    with turn:
        if _shared is None or not _shared.usable:
            stop()
            _shared = Worker(require_installation())
        return _shared


def stop() -> None:
    """End the shared worker now and free its memory. This also happens when Python exits."""
    with turn:
        if _shared is not None:
            _shared.close()
