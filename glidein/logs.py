"""The form of a line in the log that the manager, its helpers and the startds share."""

from __future__ import annotations

import logging

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """A message may quote a job or a site, whose control codes must not reach the reader's terminal."""
        return super().format(record).translate(_CONTROLS)


def configure(process: str, level: int = logging.WARNING) -> None:
    """Log to standard error, with `process` in each line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(f"%(asctime)s {process} %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=level)
