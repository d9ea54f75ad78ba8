"""A joblib backend whose batches are tasks of a `PoolExecutor`. Importing this registers it as "grid"."""

from __future__ import annotations

import concurrent.futures
import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from gridmanager.executor import PoolExecutor

ALL_JOBS = 80
"""What `n_jobs=-1` stands for: the cores of an executor's usual 10 glide-ins."""
_OPTIONS = frozenset(inspect.signature(PoolExecutor).parameters)


class GridBackend(AutoBatchingMixin, ParallelBackendBase):
    """Takes the arguments of a `PoolExecutor`, which then lasts as long as it does, or else an `executor`."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, nesting_level: int | None = None, executor: PoolExecutor | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._executor, self._options = executor, options
        self._unfinished: set[concurrent.futures.Future[Any]] = set()
        if executor and options:
            raise TypeError(f"give {min(options)} to the executor, and not beside it")

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs cannot be 0")
        wanted = self.default_n_jobs if n_jobs is None else n_jobs
        return wanted if wanted > 0 else max(ALL_JOBS + 1 + wanted, 1)

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        """`options` are those of `Parallel`, among them joblib's own for its process pools."""
        self.parallel, count = parallel, self.effective_n_jobs(n_jobs)
        self._executor = self._executor or options.get("executor")
        if self._executor is None and count > 1:
            ours = {name: value for name, value in options.items() if name in _OPTIONS}
            self._executor = PoolExecutor(**self._options | ours)
            weakref.finalize(self, self._executor.shutdown, wait=False).atexit = False
        return count

    def submit(self, func: Any, callback: Callable[[Any], object] | None = None) -> Any:
        """Each argument of a call is one of the task, so a large one that all calls share travels once."""
        assert self._executor
        values = [value for _, plain, named in func.items for value in (*plain, *named.values())]
        shapes = [(function, len(plain), list(named)) for function, plain, named in func.items]
        (empty := copy.copy(func)).items = []
        future: concurrent.futures.Future[Any]
        try:
            future = self._executor.submit(_batch_runner(), empty, shapes, *values)
        except Exception as error:  # joblib submits from callbacks too, where raising would leave it waiting
            (future := concurrent.futures.Future()).set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: concurrent.futures.Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in list(self._unfinished):
            future.cancel()

    def terminate(self) -> None:
        """It comes after each call of `Parallel`. The executor's processes stay for the next."""
        self.reset_batch_stats()


def _batch_runner() -> Callable[..., Any]:
    """An inner function is pickled whole, so the site needs none of our modules."""

    def run(batch: Any, shapes: list[tuple[Any, int, list[str]]], *values: Any) -> Any:
        rest = iter(values)
        batch.items = [
            (function, [next(rest) for _ in range(count)], {name: next(rest) for name in names})
            for function, count, names in shapes
        ]
        return batch()

    return run


joblib.register_parallel_backend("grid", GridBackend)
