"""Execution of independent tasks in this process, in local worker processes or on a Dask cluster.

The groups of a batch, the multistart runs of a fit and the equations of a discovery all use this module. A worker crash
loses only the task that caused it. joblib and Dask are slow to import, so they are imported only when used.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from dynamics.errors import FitError, InputError

Key = TypeVar("Key")
Result = TypeVar("Result")
_CONNECT_TIMEOUT_SECONDS = 10
_GC_THRESHOLD = 500_000


@dataclass(frozen=True)
class WorkerPool:
    """`jobs` local processes, or the cluster behind a Dask `client`. With `jobs` = 1, tasks run in this process."""

    jobs: int = 1
    client: Any = None

    @property
    def is_parallel(self) -> bool:
        return self.client is not None or self.jobs > 1

    @property
    def is_ready(self) -> bool:
        """Whether any worker exists. A scheduler without workers would block a task beyond any deadline."""
        with _translate_cluster_errors():
            return self.client is None or bool(self.client.nthreads())

    @property
    def count(self) -> int:
        """The number of tasks that can currently run concurrently."""
        if self.client is None:
            return self.jobs
        with _translate_cluster_errors():
            return max(sum(self.client.nthreads().values()), 1)

    def run_unordered(self, tasks: Mapping[Key, Callable[[], Result]]) -> Iterator[tuple[Key, Result | None]]:
        """Yield (key, result) in order of completion. The result is None if the task repeatedly crashes its worker."""
        if self.client is not None:
            return _run_on_cluster(tasks, self.client)
        if self.jobs > 1:
            return _run_in_local_processes(dict(tasks), min(self.jobs, max(len(tasks), 2)))
        return ((key, task()) for key, task in tasks.items())

    def run_in_order(self, tasks: Sequence[Callable[[], Result]]) -> Iterator[Result]:
        """Yield the results in the order of `tasks`. Tasks that run in this process are evaluated lazily."""
        if not self.is_parallel or len(tasks) < 2 or not self.is_ready:
            yield from (task() for task in tasks)
            return
        results = dict(
            self.run_unordered({index: partial(_run_reproducibly, task) for index, task in enumerate(tasks)})
        )
        for index in range(len(tasks)):
            if (wrapped_result := results[index]) is None:
                raise FitError("A worker died more than once, perhaps for lack of memory. Use fewer workers.")
            yield wrapped_result[0]


@contextmanager
def open_worker_pool(jobs: int | None, scheduler: str | None) -> Iterator[WorkerPool]:
    """Open the cluster at `scheduler`, or else `jobs` processes. `jobs` = None or -1 means one process per core."""
    if jobs is not None and not isinstance(jobs, Integral):
        raise InputError(f"jobs must be a whole number of worker processes, not {jobs!r}.")
    if scheduler is not None:
        with _connect_client(scheduler) as client:
            yield WorkerPool(client=client)
    elif jobs is not None and jobs > 0:
        yield WorkerPool(int(jobs))
    else:
        import joblib

        yield WorkerPool(joblib.effective_n_jobs(jobs or -1))


def _connect_client(scheduler: str) -> Any:
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask. In ratelaw's directory, run: pip install '.[cluster]'") from None
    try:
        return distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}. Check the address.") from None


def _run_reproducibly(task: Callable[[], Result]) -> tuple[Result]:
    """Run `task` with the solvers' thread and floating-point settings, so that its result is bitwise the same.

    The result is wrapped in a tuple, to distinguish a result of None from a worker crash.
    """
    with threadpool_limits(1), np.errstate(all="ignore"):
        return (task(),)


def _run_keyed_task(key: Key, task: Callable[[], Result], parent_pid: int) -> tuple[Key, Result]:
    """Return (key, task()). In a local worker, stop the garbage collector from rescanning the libraries' objects."""
    is_new_worker = os.getpid() != parent_pid and gc.get_threshold()[0] != _GC_THRESHOLD
    if is_new_worker:
        gc.set_threshold(_GC_THRESHOLD)
    result = task()
    if is_new_worker:
        gc.freeze()
    return key, result


def _run_in_local_processes(
    pending_tasks: dict[Key, Callable[[], Result]], jobs: int
) -> Iterator[tuple[Key, Result | None]]:
    import joblib

    def run_batch(keys: list[Key]) -> Iterator[tuple[Key, Result]]:
        calls = [joblib.delayed(_run_keyed_task)(key, pending_tasks[key], os.getpid()) for key in keys]
        with joblib.parallel_config("loky", inner_max_num_threads=1):
            pool = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        for key, result in pool(calls):
            del pending_tasks[key]
            yield key, result

    while pending_tasks:
        try:
            yield from run_batch(list(pending_tasks))
        except BrokenExecutor:
            # One crash breaks the entire pool, so the tasks that were running are retried one at a time.
            for key in list(islice(pending_tasks, jobs)):
                try:
                    yield from run_batch([key])
                except BrokenExecutor:
                    del pending_tasks[key]
                    yield key, None


def _run_on_cluster(tasks: Mapping[Key, Callable[[], Result]], client: Any) -> Iterator[tuple[Key, Result | None]]:
    """Use Dask's client directly, because joblib's Dask backend blocks forever on a task that Dask has abandoned."""
    import distributed

    with _translate_cluster_errors():
        key_by_future: dict[Any, Key] = {client.submit(task, pure=False): key for key, task in tasks.items()}
    for future in distributed.as_completed(list(key_by_future), loop=client.loop):
        result = None
        with _translate_cluster_errors(), suppress(distributed.KilledWorker):
            result = future.result()
        yield key_by_future.pop(future), result
        future.release()


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, FitError):
        raise
    except Exception as error:
        raise FitError(
            f"The cluster could not run a task ({type(error).__name__}: {str(error)[:200]}). Check that its scheduler "
            "is up and that its workers have this version of ratelaw, then run the command again."
        ) from error
