"""Replacing a credential in place, and the private record of how to do so again."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import certificates, files, lifetimes, myproxy, places, proxies, sources, status
from .errors import CredentialError
from .keys import Credential
from .sources import LongTermKey, Source
from .tokens import Token
from .voms import attributes, client

_SOURCES: dict[str, type[Source]] = {
    "key": LongTermKey,
    "myproxy": sources.MyProxy,
    "refresh token": sources.RefreshToken,
    "command": sources.Command,
}
_PARTS = {"shape": sources.Shape, "account": myproxy.Account}
Held = Credential | Token


def can_renew(path: files.StrPath) -> bool:
    """Whether this file is set up to be renewed with no prompt. Nothing is contacted."""
    try:
        source = CredentialFile(path).source()
    except CredentialError:
        return False
    return not (isinstance(source, LongTermKey) and source.encrypted)


def renew(path: files.StrPath) -> None:
    """Renew in place, in one step. After a failure the file is as it was, and it never expires sooner."""
    place = CredentialFile(path)
    before = place.contents()
    with place.locked():
        source = place.source()
        if place.contents() != before:
            return  # Somebody renewed it while we waited.
        current = place.current()
        made, source = place.obtain(source, current, recorded_for=current)
        old, new = status.expiry(current) if current else None, status.expiry(made)
        if old is None or new is None or new >= old:
            place.put(made, source)


def set_up(
    path: files.StrPath, source: Source, proof: Credential | None = None, *, keep: bool = True
) -> None:
    """Get a first credential from `source`, which renews it from then on if it is to be kept."""
    place = CredentialFile(path)
    with place.locked():
        place.check_replaceable()
        made, source = place.obtain(source, proof or place.current(), recorded_for=None)
        place.put(made, source if keep else None)


def initialise(path: files.StrPath, issuer: Credential, source: LongTermKey) -> None:
    """Make a proxy from a key that is already unlocked."""
    place = CredentialFile(path)
    if place.path in (files.real(source.cert), files.real(source.key)):
        raise CredentialError(
            f"the proxy would replace {place.path}, which it is made from; choose another file"
        )
    made = source.shape.proxy_from(issuer)
    with place.locked():
        kept: Source = source
        # An encrypted key cannot renew, so a daily `init` must not undo the MyProxy set-up.
        with contextlib.suppress(CredentialError):
            old, owner = place.recorded()
            if source.encrypted and isinstance(old, sources.MyProxy) and owner[:1] == _owner(made)[:1]:
                kept = dataclasses.replace(old, shape=source.shape)
        place.put(made, kept)


def destroy(path: files.StrPath) -> bool:
    """Remove a credential and its set-up. Returns whether there was either."""
    place = CredentialFile(path)
    with place.locked():
        place.check_replaceable()
        present = [each for each in (place.record_path, place.path) if os.path.exists(each)]
        lifetimes.forget(place.path)
        for each in present:
            with files.doing("remove", each):
                each.unlink()
    return bool(present)


def _owner(held: Held | None) -> list[str]:
    """Who a credential speaks for, and in what role. Empty if that cannot be told."""
    if isinstance(held, Credential):
        return [certificates.identity(held.chain), *(each.fqans[0] for each in attributes.find(held.chain))]
    return [str(held.claims[name]) for name in ("iss", "sub") if name in held.claims] if held else []


def relocate_records(folder: Path, moved: Callable[[Any], Any]) -> None:
    """Follow files to another computer. `moved` rewrites the paths in a JSON value."""
    for path in list(folder.glob("*.json")):
        with contextlib.suppress(ValueError, KeyError, TypeError):  # which its use reports
            if (record := moved(before := json.loads(files.read(path)))) != before:
                files.write(
                    new := folder / CredentialFile(record["file"]).record_path.name,
                    json.dumps(record).encode(),
                )
                if new != path:
                    path.unlink()


class CredentialFile:
    """A credential's file, and the record and lock that go with it."""

    def __init__(self, path: files.StrPath) -> None:
        self.path = files.real(path)
        self.record_path = (
            places.renewal_folder() / f"{hashlib.sha256(bytes(self.path)).hexdigest()[:32]}.json"
        )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = self.record_path.with_suffix(".lock")
        with contextlib.ExitStack() as stack:
            with files.doing("lock", lock):
                lock.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock.parent.mkdir(mode=0o700, exist_ok=True)
                descriptor = os.open(lock, os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield

    def contents(self) -> bytes:
        return files.read(self.path) if os.path.exists(self.path) else b""

    def current(self) -> Held | None:
        """What the file holds, or None if it is missing or damaged."""
        try:
            held = status.load(self.path)
            _owner(held)
        except CredentialError:
            return None
        return held

    def voms_requests(self, owner: Credential) -> list[str]:
        """What would restore the attributes in the file, if it is this person's proxy."""
        held = self.current()
        if isinstance(held, Credential) and _owner(held)[0] == _owner(owner)[0]:
            return client.requests_for(attributes.find(held.chain))
        return []

    def check_replaceable(self) -> None:
        # Online CAs leave short-lived certificates under the proxy's usual name.
        if proxies.is_long_term(self.contents()) and not self.path.name.startswith("x509up_u"):
            raise CredentialError(f"{self.path} holds a long-term certificate or key, so it is left alone")

    def obtain(self, source: Source, proof: Held | None, recorded_for: Held | None) -> tuple[Held, Source]:
        """A new credential, and the source as it is now: a new refresh token is recorded as it comes."""

        def save(changed: Source) -> None:
            nonlocal source
            source = changed
            self.record(source, recorded_for)

        made = source.obtain(proof, save)
        status.check_times(made)
        return made, source

    def put(self, held: Held, source: Source | None) -> None:
        self.check_replaceable()
        if isinstance(held, Token):  # first, so that whoever sees the new token finds its lifetime
            lifetimes.note(self.path, held)
        files.write(self.path, f"{held.value}\n".encode() if isinstance(held, Token) else held.pem())
        if source:
            self.record(source, held)
        else:
            with files.doing("remove", self.record_path):
                self.record_path.unlink(missing_ok=True)

    def record(self, source: Source, held: Held | None) -> None:
        method = next(name for name, kind in _SOURCES.items() if isinstance(source, kind))
        record = {"file": str(self.path), "owner": _owner(held), "method": method}
        files.write(self.record_path, json.dumps({**record, "settings": dataclasses.asdict(source)}).encode())

    def recorded(self) -> tuple[Source, list[str]]:
        if not os.path.exists(self.record_path):
            raise CredentialError(
                f"no renewal is set up for {self.path}; see `grid proxy --help` or `grid token init --help`"
            )
        if files.is_exposed(self.record_path):
            raise CredentialError(f"other users can open {self.record_path}; set the renewal up again")
        try:
            record = json.loads(files.read(self.record_path))
            settings = record["settings"]
            settings |= {name: part(**settings[name]) for name, part in _PARTS.items() if name in settings}
            return _SOURCES[record["method"]](**settings), list(record["owner"])
        except (ValueError, KeyError, TypeError):
            raise CredentialError(f"{self.record_path} is damaged; set the renewal up again") from None

    def source(self) -> Source:
        """The recorded source, unless another tool has since put a different credential in the file."""
        source, owner = self.recorded()
        self.check_replaceable()
        if owner and (present := _owner(self.current())) and present != owner:
            raise CredentialError(f"{self.path} now holds another identity or role; set its renewal up again")
        return source
