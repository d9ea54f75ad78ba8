"""Adds the rules under `[submit]` and the routes' hooks to the manager."""

from __future__ import annotations

from aiohttp import web

from gridmanager.api.base import MANAGER
from gridmanager.hooks.router import Router
from gridmanager.hooks.rules import Rules


def install(app: web.Application) -> None:
    manager = app[MANAGER]

    def follow() -> None:
        """Install the configured rules, if any. A submit that is under way keeps the earlier list."""
        submissions, config = manager.submissions, manager.config.submit
        others = [rule for rule in submissions.rules if not isinstance(rule, Rules)]
        submissions.rules = [*others, Rules(config)] if config.defaults or config.rules else others

    follow()
    manager.reconfigured.append(follow)
    Router(manager.queue, str(manager.home.config.parent), manager.tasks)
