"""The manager as a process: one for each queue, started on demand."""

from gridmanager import imports

imports.pin()
