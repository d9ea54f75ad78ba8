"""What a helper is told of its site."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from gahp.messages import GatewaySite, SiteSettings
from gridmanager.config.sites import SiteConfig
from gridmanager.home import Home


def folder_of(name: str, config: SiteConfig, queue: str, home: Home) -> str:
    """The queue's own at the site. Two sites may share one home folder, so its name has the site's in it."""
    site = "".join(c if c.isalnum() or c in ".-" else f"_{ord(c):x}" for c in name)
    if config.gateway:  # then it is on this computer, and the name may be a long address
        return f"{home.spool}/gateway-{site[:64]}-{zlib.crc32(name.encode()):08x}"
    return f"{config.workdir.rstrip('/')}/{queue}-{site}"


def site_settings(
    name: str,
    config: SiteConfig,
    batch: str | None,
    queue: str,
    home: Home,
    generation: int,
    environment: Mapping[str, str],
) -> SiteSettings:
    site = SiteSettings(
        batch=batch,
        host=config.host,
        transport=config.transport,
        ssh_config=config.ssh_config,
        environment=dict(environment) if config.host else {},
        setup=config.setup,
        folder=folder_of(name, config, queue, home),
        settings=dict(config.settings),
        generation=generation,
        private_dir=str(home.sockets()),
        store=str(home.store),
    )
    if config.gateway:
        site["gateway"] = GatewaySite(
            resource=config.gateway, credential=config.credential, folder=site["folder"]
        )
    return site
