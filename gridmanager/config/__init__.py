"""`config.toml`: read, checked, and edited without disturbing the user's own comments."""

from __future__ import annotations

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from glidein.durable import write_whole
from gridmanager.config.accounting import HistoryConfig, MetricsConfig
from gridmanager.config.amqp import AmqpConfig
from gridmanager.config.credentials import CredentialsConfig
from gridmanager.config.data import DataConfig
from gridmanager.config.database import DatabaseConfig
from gridmanager.config.notify import NotifyConfig
from gridmanager.config.pool import PoolConfig
from gridmanager.config.produced import with_produced
from gridmanager.config.readers import read_table, read_text, settings_of
from gridmanager.config.remote import RemoteConfig
from gridmanager.config.sites import SiteConfig, read_sites
from gridmanager.config.store import StoreConfig
from gridmanager.config.submit import SubmitConfig
from gridmanager.errors import UserError

MAX_BYTES = 1 << 20


class Config(msgspec.Struct, frozen=True):
    amqp: AmqpConfig | None = None
    credentials: CredentialsConfig = CredentialsConfig()
    database: DatabaseConfig = DatabaseConfig()
    data: DataConfig = DataConfig()
    history: HistoryConfig = HistoryConfig()
    metrics: MetricsConfig = MetricsConfig()
    notify: NotifyConfig = NotifyConfig()
    pool: PoolConfig = PoolConfig()
    remote: RemoteConfig = RemoteConfig()
    sites: Annotated[Mapping[str, SiteConfig], read_sites] = {}
    store: StoreConfig = StoreConfig()
    submit: SubmitConfig = SubmitConfig()

    @classmethod
    def read(cls, path: Path) -> Config:
        try:
            document = with_produced(tomllib.loads(read_text(path, MAX_BYTES, missing_ok=True)), path.parent)
            return cls(**read_table(document, settings_of(cls)))
        except tomllib.TOMLDecodeError as error:
            raise UserError(
                f"{path}: {error}{_odd_character(read_text(path, MAX_BYTES), str(error))}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}: {error}") from None


def _odd_character(text: str, error: str) -> str:
    """Name the character at which reading stopped, if it is one that word processors and web pages put in."""
    if place := re.search(r"line (\d+), column (\d+)", error):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            return f"; that is a {unicodedata.name(found, 'character').lower()}, so type it again"
    return ""


def write_site(path: Path, name: str, table: Mapping[str, Any] | None) -> None:
    """Add a site or set some of its settings, or with no table remove it."""
    import tomlkit  # only editing needs it

    document = tomlkit.parse(read_text(path, MAX_BYTES, missing_ok=True))
    key = next((key for key in document if key.lower() == "sites"), "sites")
    sites = document.setdefault(key, tomlkit.table(is_super_table=True))
    if table is None:
        sites.pop(name, None)
    elif name in sites:
        for setting, value in table.items():
            sites[name][next((key for key in sites[name] if key.lower() == setting), setting)] = value
    else:
        sites[name] = dict(table)
    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, tomlkit.dumps(document).encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
