"""Snakemake finds `--executor grid` by the name of this package."""

from gridmanager.snakemake.executor import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]
