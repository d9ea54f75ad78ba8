"""The forms of Amazon's hosts. Signing a URL shows where a request would go, and sends none."""

import socket
from urllib.parse import parse_qs, urlsplit

import pytest

from gridmanager.config.data import EndpointConfig
from gridmanager.data.endpoints.s3 import S3
from gridmanager.jobs.locations import Location

LINK = "bucket.vpce-1a2b-3c4d.s3.eu-west-1.vpce.amazonaws.com"


@pytest.mark.parametrize(
    ("written", "reached", "region"),
    [
        ("lab.s3.dualstack.eu-west-1.amazonaws.com", None, "eu-west-1"),
        ("s3.dualstack.eu-west-1.amazonaws.com/lab", "lab.s3.dualstack.eu-west-1.amazonaws.com", "eu-west-1"),
        ("lab.s3-accelerate.amazonaws.com", None, "us-west-2"),
        ("lab.s3-accelerate.dualstack.amazonaws.com", None, "us-west-2"),
        ("lab.s3-fips.us-gov-west-1.amazonaws.com", None, "us-gov-west-1"),
        ("lab.s3-fips.dualstack.us-east-2.amazonaws.com", None, "us-east-2"),
        ("lab.s3.cn-north-1.amazonaws.com.cn", None, "cn-north-1"),
        ("lab.s3-eu-west-1.amazonaws.com", "lab.s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("lab.s3-website-eu-west-1.amazonaws.com", "lab.s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("lab.s3-external-1.amazonaws.com", "lab.s3.us-east-1.amazonaws.com", "us-east-1"),
        ("my.s3.lab.s3.eu-west-1.amazonaws.com", "s3.eu-west-1.amazonaws.com/my.s3.lab", "eu-west-1"),
        ("s3.eu-west-1.amazonaws.com/lab", "lab.s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("door-123456789012.s3-accesspoint.eu-west-1.amazonaws.com", None, "eu-west-1"),
        (f"lab.{LINK}", f"{LINK}/lab", "eu-west-1"),
        (f"{LINK}/lab", None, "eu-west-1"),
        ("s3.example.org/lab", None, "us-west-2"),
    ],
)
def test_a_host_gives_its_bucket_and_region(monkeypatch, tmp_path, written, reached, region):
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it used the network"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    location = Location.parse(f"s3://{written}/a/key")
    store = S3(location.host, EndpointConfig(), ["id", "secret"], False, "us-west-2", 1)
    url = urlsplit(store.signed_url(location, 60))
    assert url.netloc + url.path == f"{reached or written}/a/key"
    assert parse_qs(url.query)["X-Amz-Credential"][0].split("/")[2] == region
