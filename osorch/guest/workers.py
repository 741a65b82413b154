"""Patches process pools: seeds each worker and task, and reports results that are lost."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import random
import runpy
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from typing import Any

from . import seeding, start_methods
from .imports import call_on_import
from .start_methods import CallOnLoad

_PACKAGE_LOADER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")
_MAX_TASKS_INDEX = 9  # Of `maxtasksperchild`, among the later arguments of `_handle_workers`.
_WORKER_HINT = (
    "Its error, if it had one, is printed above. A pool's workers know only the functions that "
    "were defined before the pool was created."
)


class _SeededTask:
    def __init__(self, function: Any, seed: int, key: seeding.Key) -> None:
        self._function, self._seed, self._key, self._sender_pid = function, seed, key, os.getpid()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if os.getpid() != self._sender_pid:
            seeding.seed_task(self._seed, self._key)
        return self._function(*arguments, **keywords)


def _create_task_wrapper(pool_type: str) -> Callable[[Any, int], Any]:
    """Return a function that wraps the callable of the task with a given index."""
    branch = seeding.create_branch(pool_type)
    if not branch:
        return lambda function, index: function
    seed, key = branch
    return lambda function, index: _SeededTask(function, seed, (*key, index))


def _patch_pool_tasks(module: Any) -> None:
    generate_tasks, apply_async = module.Pool._guarded_task_generation, module.Pool.apply_async

    def is_parallel(pool: Any) -> bool:
        return pool._processes > 1 and not isinstance(pool, module.ThreadPool)

    def generate_seeded_tasks(pool: Any, *arguments: Any) -> Any:
        tasks = generate_tasks(pool, *arguments)
        if not is_parallel(pool):
            return tasks
        wrap = _create_task_wrapper("pool")
        return ((job, index, wrap(function, index), *rest) for job, index, function, *rest in tasks)

    @functools.wraps(apply_async)
    def apply_seeded(self: Any, func: Any, *arguments: Any, **keywords: Any) -> Any:
        task = _create_task_wrapper("pool")(func, 0) if is_parallel(self) else func
        return apply_async(self, task, *arguments, **keywords)

    module.Pool._guarded_task_generation = generate_seeded_tasks
    module.Pool.apply_async = apply_seeded


def _fail_jobs(jobs: dict[int, Any], error: Exception) -> None:
    def set_errors(pending_jobs: list[Any], pools: list[Any]) -> None:
        for job in pending_jobs:
            job._number_left = 1  # `map` reports an error only with its last chunk.
            with contextlib.suppress(KeyError):  # Ending a job may have removed it.
                job._set(getattr(job, "_index", 0), (False, error))
                del jobs[job._job]

    # A job may hold the last reference to its pool, which cannot be finalized in its own threads.
    pending_jobs = list(jobs.values())
    pools = [job._pool for job in pending_jobs]
    threading.Thread(target=set_errors, args=(pending_jobs, pools), daemon=True).start()


def _patch_pool_failures(module: Any) -> None:
    """Make `Pool` raise where it would wait forever for a result that is lost."""
    pool_class = module.Pool
    handle_workers, handle_results = pool_class._handle_workers, pool_class._handle_results
    join_exited_workers = pool_class._join_exited_workers
    handler = threading.local()  # Each pool has a thread that handles its workers.

    def handle_workers_with_jobs(jobs: dict[int, Any], *arguments: Any) -> None:
        handler.jobs, handler.recycles_workers = jobs, bool(arguments[_MAX_TASKS_INDEX])
        handle_workers(jobs, *arguments)

    def join_and_report(workers: list[Any]) -> Any:
        previous_workers = list(workers)
        has_joined = join_exited_workers(workers)
        for worker in previous_workers:
            is_expected = worker.exitcode == 0 and handler.recycles_workers
            if worker not in workers and not is_expected:
                message = f"{worker.name} exited with code {worker.exitcode}. {_WORKER_HINT}"
                _fail_jobs(handler.jobs, RuntimeError(message))
        return has_joined

    def handle_and_report(queue: Any, get: Callable[[], Any], jobs: dict[int, Any]) -> None:
        def get_or_report() -> Any:
            while True:
                try:
                    return get()
                except (OSError, EOFError):
                    raise
                except Exception as cause:
                    message = f"A worker's result or exception cannot be unpickled: {cause!r}"
                    _fail_jobs(jobs, RuntimeError(message))

        handle_results(queue, get_or_report, jobs)

    pool_class._handle_workers = staticmethod(handle_workers_with_jobs)
    pool_class._join_exited_workers = staticmethod(join_and_report)
    pool_class._handle_results = staticmethod(handle_and_report)


def _patch_executor(module: Any) -> None:
    submit = module.ProcessPoolExecutor.submit

    @functools.wraps(submit)
    def submit_seeded(self: Any, fn: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if getattr(self._mp_context, "forks_where_safe", False):
            # As for the fork method: every worker starts before the executor's own threads do.
            self._safe_to_dynamically_spawn_children = False
        task = _create_task_wrapper("executor")(fn, 0) if self._max_workers > 1 else fn
        return submit(self, task, *arguments, **keywords)

    module.ProcessPoolExecutor.submit = submit_seeded


class _SizedTasks:
    """joblib reports progress against the length of its input."""

    def __init__(self, tasks: Iterator[Any], length: int) -> None:
        self._tasks, self._length = tasks, length

    def __iter__(self) -> Iterator[Any]:
        return self._tasks

    def __len__(self) -> int:
        return self._length


def _patch_joblib(module: Any) -> None:
    call = module.Parallel.__call__

    @functools.wraps(call)
    def call_seeded(self: Any, iterable: Any) -> Any:
        # Another backend's workers may be on machines that cannot import this module.
        is_local = type(self._backend).__name__ in ("LokyBackend", "MultiprocessingBackend")
        if self.n_jobs == 1 or not is_local:
            return call(self, iterable)
        wrap = _create_task_wrapper("joblib")
        tasks = ((wrap(task[0], index), *task[1:]) for index, task in enumerate(iterable))
        if isinstance(iterable, Sized):
            return call(self, _SizedTasks(tasks, len(iterable)))
        return call(self, tasks)

    module.Parallel.__call__ = call_seeded


def _reduce_generator(generator: Any) -> Any:
    return seeding.reduce_global_generator(generator) or generator.__reduce__()


def _register_generators(reduction: Any) -> None:
    """Only the picklers of pools: a model that the code saves must keep its generator's state."""
    reduction.register(random.Random, _reduce_generator)
    call_on_import(
        "numpy.random", lambda module: reduction.register(module.RandomState, _reduce_generator)
    )


def _patch_spawn(module: Any) -> None:
    """A new interpreter unpickles its preparation data before anything else."""
    get_preparation_data = module.get_preparation_data

    @functools.wraps(get_preparation_data)
    def get_data_with_hooks(*arguments: Any, **keywords: Any) -> dict[str, Any]:
        calls = (
            CallOnLoad(runpy.run_path, _PACKAGE_LOADER),
            CallOnLoad(_start_worker, seeding.create_branch("spawn")),
        )
        return {**get_preparation_data(*arguments, **keywords), "osorch": calls}

    module.get_preparation_data = get_data_with_hooks


def _start_worker(branch: tuple[int, seeding.Key] | None) -> None:
    install_process_hooks()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pool kills its workers, with their buffers.
        sys.stdout.reconfigure(line_buffering=True)
    if branch:
        seeding.seed_process(*branch)


@functools.cache
def install_process_hooks() -> None:
    """Install all that a kernel and its workers need for seeds and process pools."""
    seeding.install_seeding()
    start_methods.install_start_methods()
    call_on_import("multiprocessing.pool", _patch_pool_failures)
    call_on_import("multiprocessing.pool", _patch_pool_tasks)
    call_on_import("concurrent.futures.process", _patch_executor)
    call_on_import("joblib.parallel", _patch_joblib)
    call_on_import("multiprocessing.reduction", _register_generators)
    call_on_import("joblib.externals.loky.backend.reduction", _register_generators)
    call_on_import("multiprocessing.spawn", _patch_spawn)
    call_on_import("joblib.externals.loky.backend.spawn", _patch_spawn)
