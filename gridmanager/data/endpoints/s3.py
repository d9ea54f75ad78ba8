"""S3 and its likes, through botocore. An object appears only when its upload is completed."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import botocore.session
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from gridmanager.config.data import EndpointConfig
from gridmanager.data.endpoints import base
from gridmanager.data.endpoints.base import (
    CHUNK,
    UNSEEN,
    Endpoint,
    FileEntry,
    PartialFile,
    TransferError,
    regrouped,
)
from gridmanager.jobs.locations import Checksum, Location

PART = 8 << 20
_MOST_PARTS = 10_000
_AT_AMAZON = re.compile(
    r"""(?:(?P<bucket>.+)\.)? s3 (?P<kind>-accelerate|-fips|-external-1|-website)? (?P<dualstack>\.dualstack)?
    (?:[.-](?P<region>[a-z]+(?:-[a-z]+)+-\d+))? \.amazonaws\.com(?:\.cn)? (?::443)?""",
    re.I | re.X,
)
_PRIVATE_LINK = re.compile(
    r"(?:(.+)\.)?(bucket\.vpce-[\w-]+\.s3\.([\w-]+)\.vpce\.amazonaws\.com(?:\.cn)?)", re.I
)
_ACCESS_POINT = re.compile(
    r"([\w-]+)-(\d{12})\.s3-accesspoint(-fips)?(\.dualstack)?\.([\w-]+)\.amazonaws\.com(?:\.cn)?", re.I
)
_PASSING = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
_PASSING_CODES = (
    "BadDigest",
    "ConditionalRequestConflict",
    "NoSuchUpload",
    "PreconditionFailed",
    "RequestTimeout",
    "SlowDown",
)


class _Address(NamedTuple):
    bucket: str
    """Empty if paths begin with it."""
    region: str = ""
    url: str | None = None
    variants: tuple[str, ...] = ()
    """Of Amazon's endpoints: `accelerate`, `dualstack` or `fips`."""


def _address(host: str) -> _Address:
    def variants(*parts: str | None) -> tuple[str, ...]:
        return tuple(part[1:].lower() for part in parts if part)

    if found := _AT_AMAZON.fullmatch(host):
        region = found["region"] or ("us-east-1" if found["kind"] == "-external-1" else "")
        return _Address(found["bucket"] or "", region, None, variants(found["kind"], found["dualstack"]))
    if found := _PRIVATE_LINK.fullmatch(host):
        return _Address(found[1] or "", found[3], f"https://{found[2]}")
    if found := _ACCESS_POINT.fullmatch(host):
        name, account, fips, dualstack, region = found.groups()
        partition = botocore.session.Session().get_partition_for_region(region)
        arn = f"arn:{partition}:s3:{region}:{account}:accesspoint/{name}"
        return _Address(arn, region, None, variants(fips, dualstack))
    return _Address("", url=f"https://{host}") if "." in host or ":" in host else _Address(host)


class S3(Endpoint):
    faithful = True

    def __init__(
        self, host: str, config: EndpointConfig, keys: list[str], ambient: bool, region: str, timeout: float
    ) -> None:
        """`host` is a bucket, a bucket's host at Amazon, or a server whose paths begin with a bucket."""
        with _talking(f"s3://{host}"):
            address = _address(host)
        url, self._bucket, region = config.url or address.url, address.bucket, address.region or region
        variants = {} if url else dict.fromkeys(address.variants, True)
        self._small: dict[str, bytes] = {}
        self._parts: dict[str, list[dict[str, Any]]] = {}
        with _talking(f"s3://{host}"):
            session = botocore.session.Session(profile=config.profile)
            # These would ask a link-local address for the machine's credentials, which are not the user's.
            for provider in ("iam-role", "container-role"):
                session.get_component("credential_provider").remove(provider)
            if keys:
                session.set_credentials(*keys)
            settings = Config(
                signature_version="s3v4" if (keys or ambient) and session.get_credentials() else UNSIGNED,
                defaults_mode="standard",  # `auto` would ask that address too
                connect_timeout=timeout,
                read_timeout=timeout,
                retries={"total_max_attempts": 1},
                max_pool_connections=32,
                s3={
                    "addressing_style": "path" if url else "virtual" if address.region else "auto",
                    "use_accelerate_endpoint": "accelerate" in variants,
                },
                use_dualstack_endpoint=variants.get("dualstack"),
                use_fips_endpoint=variants.get("fips"),
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            )
            region = region or config.region or session.get_config_variable("region") or "us-east-1"
            self._client = session.create_client(
                "s3", region, verify=config.ca_file, endpoint_url=url, config=settings
            )

    def signed_url(self, location: Location, seconds: int) -> str:
        with _talking(location):
            return str(self._client.generate_presigned_url("get_object", self._name(location), seconds))

    def stat(self, location: Location) -> FileEntry | None:
        name = self._name(location)
        with _talking(location):
            if name["Key"] and not name["Key"].endswith("/"):
                with _unless_absent():
                    found = self._client.head_object(**name)
                    noted = {key.lower(): value for key, value in found["Metadata"].items()}.get("sha256", "")
                    checksum = Checksum("sha256", noted) if re.fullmatch("[0-9a-f]{64}", noted) else None
                    return FileEntry("", False, found["ContentLength"], found.get("ETag", ""), checksum)
            with _unless_absent():
                listed = self._client.list_objects_v2(Bucket=name["Bucket"], Prefix=_prefix(name), MaxKeys=1)
                if listed.get("Contents") or not name["Key"]:
                    return FileEntry(folder=True)
        return None

    def occupant(self, location: Location) -> FileEntry | None:
        with _talking(location):
            try:
                found = self._client.head_object(**self._name(location))
            except exceptions.ClientError as error:
                # Keys that may not read get 403, and so do those that may not list, for an absent object.
                if (status := error.response["ResponseMetadata"]["HTTPStatusCode"]) not in (403, 404):
                    raise
                return UNSEEN if status == 403 else None
        now = base.http_time(found["ResponseMetadata"]["HTTPHeaders"].get("date", ""))
        modified = found.get("LastModified")
        return FileEntry(
            size=found["ContentLength"], modified_by=modified and base.on_our_clock(modified.timestamp(), now)
        )

    def probe(self, location: Location, algorithm: str) -> FileEntry | None:
        """Amazon refuses a conditional write. Another server may ignore the condition, and say nothing."""
        at_amazon = re.search(r"\.amazonaws\.com(\.cn)?$", self._client.meta.endpoint_url)
        return UNSEEN if at_amazon else super().probe(location, algorithm)

    def walk(self, folder: Location, **options: str) -> Iterator[FileEntry]:
        name, lister = self._name(folder), self._client.get_paginator("list_objects_v2")
        with _talking(folder):
            for page in lister.paginate(Bucket=name["Bucket"], Prefix=_prefix(name), **options):
                for item in (*page.get("Contents", ()), *page.get("CommonPrefixes", ())):
                    if below := (item.get("Key") or item["Prefix"]).removeprefix(_prefix(name)):
                        marker = below.endswith("/")
                        yield FileEntry(below.removesuffix("/"), marker, None if marker else item["Size"])

    def children(self, folder: Location) -> Iterator[FileEntry]:
        return self.walk(folder, Delimiter="/")

    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        if offset and offset == entry.size:
            return
        asked = {"Range": offset and f"bytes={offset}-", "IfMatch": entry.version}
        with _talking(location):
            found = self._client.get_object(**self._name(location), **{k: v for k, v in asked.items() if v})
            with contextlib.closing(found["Body"]) as body:
                yield from body.iter_chunks(CHUNK // 4)

    def begin(self, draft: PartialFile, resume: bool) -> None:
        """It always starts at 0, so that all is hashed. `write` passes over the parts that are there."""
        if not (name := self._name(draft.target))["Key"] or name["Key"].endswith("/"):
            raise TransferError(f"{draft.target} names no object")
        self._parts[draft.key] = []
        with _talking(draft.target):
            if draft.handle:
                with _unless_absent():
                    pages = self._client.get_paginator("list_parts").paginate(**name, UploadId=draft.handle)
                    self._parts[draft.key] = [part for page in pages for part in page.get("Parts", ())]
                    draft.spared = sum(part["Size"] for part in self._parts[draft.key])
                    return
            if draft.source.size is None or draft.source.size > PART:
                draft.handle = self._client.create_multipart_upload(**name)["UploadId"]

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        if not draft.handle:
            self._small[draft.key] = b"".join(chunks)
            return
        there = {part["PartNumber"]: part["ETag"] for part in self._parts[draft.key]}
        size, parts = max(PART, -(-(draft.source.size or 0) // _MOST_PARTS)), []
        for number, piece in enumerate(regrouped(chunks, itertools.repeat(size)), 1):
            digest = hashlib.md5(piece, usedforsecurity=False).digest()
            if (tag := there.get(number, "")).strip('"') != digest.hex():
                with _talking(draft.target):
                    tag = self._client.upload_part(
                        **self._name(draft.target),
                        UploadId=draft.handle,
                        PartNumber=number,
                        Body=piece,
                        ContentMD5=base64.b64encode(digest).decode(),
                    )["ETag"]
            parts.append({"PartNumber": number, "ETag": tag})
        self._parts[draft.key] = parts

    def publish(self, draft: PartialFile) -> None:
        name, parts = self._name(draft.target), self._parts.pop(draft.key)
        name |= {"IfNoneMatch": "*"} if draft.only_if_absent else {}
        with _talking(draft.target), _unless_taken(draft.target):
            if draft.handle:
                self._client.complete_multipart_upload(
                    **name, UploadId=draft.handle, MultipartUpload={"Parts": parts}
                )
                return
            body = self._small.pop(draft.key)
            md5 = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
            noted = {"sha256": hashlib.sha256(body).hexdigest()}
            self._client.put_object(**name, Body=body, ContentMD5=md5, Metadata=noted)

    def discard(self, draft: PartialFile) -> None:
        self._small.pop(draft.key, None)
        self._parts.pop(draft.key, None)
        if draft.handle:
            with _talking(draft.target), _unless_absent():
                self._client.abort_multipart_upload(**self._name(draft.target), UploadId=draft.handle)
            draft.handle = ""

    def delete(self, location: Location, folder: bool = False) -> None:
        name = self._name(location)
        if key := _prefix(name) if folder else name["Key"]:
            with _talking(location), _unless_absent():
                self._client.delete_object(Bucket=name["Bucket"], Key=key)

    def _name(self, location: Location) -> dict[str, str]:
        path = (location.plain_path + location.query).removeprefix("/")
        bucket, _, key = (self._bucket, "", path) if self._bucket else path.partition("/")
        return {"Bucket": bucket, "Key": key}


def _prefix(name: dict[str, str]) -> str:
    return name["Key"] and name["Key"].rstrip("/") + "/"


@contextlib.contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
            raise


@contextlib.contextmanager
def _unless_taken(target: Location) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] != 412:
            raise
        raise base.InTheWay(
            f"{target} exists and your keys may not read it, so it is kept; to replace it, {base.OVERWRITE}"
        ) from None


@contextlib.contextmanager
def _talking(about: object) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        # Only its code, because a server's message may quote the key's id and the signed request.
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response["Error"].get("Code")
        advice = "; check your keys" if status in (401, 403) else ""
        passing = status >= 500 or status == 429 or code in _PASSING_CODES
        raise TransferError(f"{about}: {error.operation_name} got {code}{advice}", passing) from None
    except (exceptions.BotoCoreError, urllib3.exceptions.HTTPError, OSError, ValueError) as error:
        lasting = isinstance(error, ValueError | exceptions.BotoCoreError) and not isinstance(error, _PASSING)
        raise TransferError(f"{about}: {error}", not lasting and "CERTIFICATE" not in str(error)) from None
