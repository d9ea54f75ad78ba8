"""Python tasks on the grid: a `concurrent.futures.Executor` whose tasks are jobs."""

from gridmanager.executor.executor import PoolExecutor
from gridmanager.executor.future import TaskFuture, TaskLost

__all__ = ["PoolExecutor", "TaskFuture", "TaskLost"]
