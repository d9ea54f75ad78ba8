import pytest

from gridmanager.config.data import DataConfig
from gridmanager.errors import UserError
from gridmanager.jobs.locations import Checksum
from gridmanager.submit import Description, dry_run
from gridmanager.submit.transfers import transfer_ad


@pytest.mark.parametrize(
    ("source", "destination", "target", "endpoints"),
    [
        ("a", "b", "/home/b", "file://"),
        ("a", "out/", "/home/out/a", "file://"),
        ("a/", "out/", "/home/out/", "file://"),
        ("./x:y", "north:", "north:./x:y", "north:"),
        ("north:~/a b", "DAVS://Host/in/", "davs://Host/in/a%20b", "https://host north:"),
        ("https://host/a%20b?v=2", ".", "/home/a b", "https://host"),
        ("file:///a%20b", "s3://bucket", "s3://bucket/a%20b", "s3://bucket"),
    ],
)
def test_where_a_copy_goes(source, destination, target, endpoints):
    ad = transfer_ad(source, destination, "/home")
    assert (ad["DataDestination"], ad["DataEndpoints"]) == (target, endpoints)


def test_checksums_are_read_as_tools_print_them():
    assert (
        str(Checksum.parse(" SHA-256:" + "AB" * 32))
        == str(Checksum.parse("ab" * 32))
        == "sha256:" + "ab" * 32
    )
    assert str(Checksum.parse("ADLER32:1f")) == "adler32:0000001f"


def read(tmp_path, text):
    (tmp_path / "t.sub").write_bytes(text.encode())
    return [job["ad"] for job in dry_run(Description.read(str(tmp_path / "t.sub"), []))]


def test_a_submit_file_gives_the_same_ad_however_it_was_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = '\ufeffUniverse = DATA\r\nDATA_SOURCE = "a b" \r\n\r\ndata_destination=north:in/\r\n'
    (ad,) = read(tmp_path, f"{text}data_fallbacks = \"s3://b/k 'c d'\"\r\nqueue\r\n")
    wanted = transfer_ad("a b", "north:in/", str(tmp_path), fallbacks=["s3://b/k", "c d"])
    assert {name: ad[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("universe = data", "needs 'data_source"),
        ("data_source = a", "needs 'data_destination"),
        ("data_source = a\ndata_destination = a/b", "into itself"),
        ("data_source = a\ndata_destination = b\nexecutable = /bin/sh", "runs no program"),
        ("data_source = a\ndata_destination = b\nuniverse = vanilla", "data universe"),
        ("data_source = a\ndata_destination = b\ndata_checksum = md5:12", "32 hexadecimal digits"),
        ("data_source = http://host:x/a\ndata_destination = b", "host and port"),
        ("data_source = a\ndata_destination = b\ndata_fallbacks = https://me:hush@host/a", "secret"),
        ("shell = true\ntransfer_input_files = https://host/a?X-Amz-Signature=hush", "secret"),
        ('shell = true\ntransfer_output_remaps = "a = https://host/a?authz=hush"', "secret"),
        ("shell = true\ntransfer_input_files = https://one/a, https://two/a", "both arrive"),
        ("shell = true\ntransfer_input_files = https://host", "file's name"),
        ("shell = true\noutput_destination = results", "not a URL"),
        ("shell = true\ntransfer_plugins = own", "SCHEME = PROGRAM"),
        ("shell = true\ntransfer_plugins = own = absent", "no file"),
        ("shell = true\ns3_access_key_id_file = absent", "no file"),
    ],
)
def test_mistakes_are_named_with_their_line(tmp_path, lines, said):
    with pytest.raises(UserError, match=r"t\.sub, line \d") as caught:
        read(tmp_path, f"{lines}\nqueue\n")
    assert said in str(caught.value) and "hush" not in str(caught.value)


def test_the_settings_of_an_endpoint_are_found_by_any_spelling():
    config = DataConfig.read(
        {"Endpoints": {"DAVS://Host/": {"max-transfers": 9}, "north:": {"max_transfers": 1}}}
    )
    assert [config.limit(name) for name in ("https://host", "north:", "s3://other")] == [9, 1, 4]
    with pytest.raises(ValueError, match="with its colon"):
        DataConfig.read({"endpoints": {"north": {}}})
