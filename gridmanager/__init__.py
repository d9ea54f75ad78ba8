"""One durable job queue for every cluster you can log in to."""

from gridmanager import imports

imports.watch()
