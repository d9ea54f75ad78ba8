"""A Dask cluster whose workers are jobs, and whose scheduler is in this process."""

from gridmanager.dask.cluster import GridCluster

__all__ = ["GridCluster"]
