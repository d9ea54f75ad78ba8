"""The passwords of package indexes. They are read where the user keeps them, and are written nowhere else."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from gridmanager.errors import UserError
from gridmanager.software.spec import text_of, toml_of, uv_settings

_LOGIN = re.compile(r"(?<=://)(?<!ssh://)[^/\s\"']*@")
_TOKEN = re.compile(r"(?<=://)([^/\s\"']+)/t/[\w-]{16,}(?=/)")
"""A conda channel's is part of its path."""
_URL = re.compile(r"https?://[^\s\"']+")


def hidden(text: str) -> str:
    """The text with the passwords taken out of its URLs."""
    return _TOKEN.sub(r"\1", _LOGIN.sub("", text))


def expanded(text: str) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda found: os.environ.get(found[1], found[0]), text)


class Passwords:
    """Those in the URLs of some files, of uv's settings and of the environment. Requests reads ~/.netrc."""

    def __init__(self, files: Iterable[str]) -> None:
        settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        texts = [value for name, value in os.environ.items() if name.startswith(("UV_", "PIP_", "CONDA_"))]
        for path in (*files, os.environ.get("UV_CONFIG_FILE", f"{settings}/uv/uv.toml")):
            with contextlib.suppress(OSError, UserError):
                if not path.endswith((".lock", ".whl", ".gz", ".zip")):
                    texts += [expanded(text_of(path)), *_of_named_indexes(path)]
        self._urls = [url for text in texts for url in _URL.findall(text) if url != hidden(url)]

    def restored(self, url: str) -> str:
        """The URL with the password for its server: of several, the one whose path is most like its own."""
        fitting = [known for known in self._urls if urlsplit(hidden(known))[:2] == urlsplit(url)[:2]]
        if not fitting:
            return url
        best = max(fitting, key=lambda known: len(os.path.commonpath([hidden(known), url])))
        token = _TOKEN.search(_LOGIN.sub("", best))
        login, server = _LOGIN.search(best), urlsplit(url).netloc
        return url.replace(server, (login[0] if login else "") + (token[0] if token else server), 1)


def _of_named_indexes(path: str) -> Iterable[str]:
    """uv takes these from UV_INDEX_NAME_USERNAME and UV_INDEX_NAME_PASSWORD."""
    settings = toml_of(path) if path.endswith(".toml") else {}
    for index in (*settings.get("index", ()), *uv_settings(settings).get("index", ())):
        name = re.sub(r"\W", "_", index.get("name", "")).upper()
        login = [os.environ.get(f"UV_INDEX_{name}_{part}", "") for part in ("USERNAME", "PASSWORD")]
        if any(login):
            yield index["url"].replace("://", f"://{':'.join(quote(part, '') for part in login)}@", 1)
