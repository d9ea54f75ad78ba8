"""Ways to reach `sh` at a site."""

from __future__ import annotations

from backends.transports.base import Transport
from gahp.messages import SiteSettings


def transport_for(site: SiteSettings) -> Transport:
    # asyncssh takes a third of a second to import, so only the sites that use it pay for it.
    if site["host"] is None:
        from backends.transports.local import LocalTransport

        return LocalTransport()
    if site["transport"] == "ssh":
        from backends.transports.openssh import OpenSshTransport

        name = site["folder"].rpartition("/")[2]
        return OpenSshTransport(site["host"], site["ssh_config"], site["private_dir"], name)
    from backends.transports.builtin import BuiltinTransport

    return BuiltinTransport(site["host"], site["ssh_config"], site["private_dir"])
