"""A client of the manager's API. It needs only the standard library."""

from gridmanager.client.client import Client
from gridmanager.client.connection import ApiError, NotRunning
from gridmanager.client.dags import Dag
from gridmanager.client.login import Login
from gridmanager.client.silence import Unresponsive

__all__ = ["ApiError", "Client", "Dag", "Login", "NotRunning", "Unresponsive"]
