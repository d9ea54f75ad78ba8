import io
import re
from pathlib import Path
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import classads
from gridmanager.submit import Description, SubmitError, dry_run
from gridmanager.submit.jsdl import translate
from gridmanager.submit.sources import Sources

EXAMPLE = Path(__file__).parents[3] / "examples/jsdl"
CORE = "http://schemas.ggf.org/jsdl/2005/11/jsdl"


def document(posix="", resources="", rest="", program="/bin/true"):
    """`posix` is line 3, `resources` line 5, and `rest` starts on line 6."""
    return (
        f'<JobDefinition xmlns="{CORE}"><JobDescription>\n'
        f'<Application><POSIXApplication xmlns="{CORE}-posix"><Executable>{program}</Executable>\n'
        f"{posix}\n</POSIXApplication></Application>\n<Resources>{resources}</Resources>\n"
        f"{rest}</JobDescription></JobDefinition>"
    )


def staged(name, source=None, target=None, flag="overwrite", more=""):
    ends = {"Source": source, "Target": target}
    more += "".join(f"<{side}><URI>{uri}</URI></{side}>" for side, uri in ends.items() if uri)
    return (
        f"<DataStaging><FileName>{name}</FileName><CreationFlag>{flag}</CreationFlag>{more}</DataStaging>\n"
    )


def amounts(**values):
    return "".join(
        f"<{name}>{f'<Exact>{value}</Exact>' if isinstance(value, int) else value}</{name}>"
        for name, value in values.items()
    )


def read(text, *overrides):
    return Description(
        translate(text.encode(), "job.jsdl"),
        "job.jsdl",
        overrides,
        Sources(str(Path.cwd()), {}),
        is_file=False,
    )


def ad_of(description):
    (ad,) = description.jobs(1)
    return {name: value for name, value in ad.items() if name not in ("JobSubmitFile", "GridRecipe")}


def test_a_document_gives_the_ad_of_the_like_submit_file(describe, folder):
    posix = """<Argument>two words</Argument><Argument/><Argument>it's "so"</Argument>
        <Input>feed</Input><Output>o</Output><Error>e</Error><Environment name="A">1 2</Environment>
        <WallTimeLimit>90</WallTimeLimit>"""
    rest = "<JobIdentification><JobName>trial</JobName><JobProject>p1</JobProject></JobIdentification>"
    rest += staged("job.sh", "job.sh") + staged("feed", "in.txt") + staged("o", target="a/my%20out")
    rest += staged("x.dat", f"file://{folder}/a/x.dat") + staged("deep/y", "b/x.dat", "file:y;2")
    resources = amounts(IndividualCPUCount=2, IndividualPhysicalMemory=2**30, IndividualDiskSpace=2**20)
    twin = f"""
        arguments = "'two words' '' 'it''s ""so""'"
        environment = "A='1 2'"
        input = in.txt
        output = a/my out
        error = e
        batch_runtime = 90
        batch_name = trial
        batch_project = p1
        request_cpus = 2
        request_memory = 3GB
        request_disk = 1MB
        transfer_input_files = {folder}/a/x.dat, b/x.dat
        transfer_input_remaps = "in.txt = feed; b/x.dat = deep/y"
        transfer_output_files = deep/y
        transfer_output_remaps = "deep/y = y\\;2"
        queue"""
    ours = read(document(posix, resources, rest, "./job.sh"), "request_memory=3GB")
    assert ad_of(ours) == ad_of(describe(twin))
    assert not ours.warnings


def test_urls_become_inputs_and_remaps(folder):
    rest = staged("in", "https://example.org/a,b?x=1") + staged("log", target="s3://bucket/run/log")
    ad = ad_of(read(document("<Input>in</Input><Output>log</Output>", rest=rest)))
    assert ad["TransferInput"] == "https://example.org/a%2Cb?x=1"
    assert ad["TransferInputRemaps"] == r"https://example.org/a%2Cb?x\=1 = in"
    assert (ad["TransferOutput"], ad["TransferOutputRemaps"]) == ("log", "log = s3://bucket/run/log")
    assert (ad["In"], ad["TransferIn"], ad["Out"], ad["TransferOut"]) == ("in", False, "log", False)


def test_file_systems_and_a_working_directory(folder):
    posix = """<WorkingDirectory filesystemName="HOME">run</WorkingDirectory><Output>kept</Output>
        <Argument filesystemName="DATA">set</Argument><Environment name="T" filesystemName="TMP"/>"""
    resources = '<FileSystem name="DATA"><MountPoint>/data</MountPoint></FileSystem>'
    more = "<FilesystemName>HOME</FilesystemName><DeleteOnTermination>true</DeleteOnTermination>"
    ours = read(document(posix, resources, staged("run/in.txt", "in.txt", more=more)))
    ad = ad_of(ours)
    assert (ad["RemoteIwd"], ad["Arguments"], ad["Environment"]) == ("~/run", "/data/set", "T=/tmp")
    assert (ad["TransferInput"], ad["TransferOut"]) == ("in.txt", False)
    assert "TransferInputRemaps" not in ad
    assert [warning[:52] for warning in ours.warnings] == [
        "job.jsdl, line 7: <DeleteOnTermination>: not honoure"
    ]


PIECES = [
    "$(Process)",
    "$$(Name)",
    "$ENV(HOME)",
    "$$(DOLLARDOLLAR)",
    "(arguments",
    "/Expr(1)/",
    *"$()'\"\\ \n#é",
]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), min_size=1, max_size=3))
def test_text_stays_text(words):
    posix = "".join(f"<Argument>{escape(word)}</Argument>" for word in words)
    (job,) = dry_run(read(document(f'{posix}<Environment name="A">{escape(words[0])}</Environment>')))
    assert (job["argv"], job["env"]) == (words, {"A": words[0]})


AT_MOST = "<UpperBoundedRange>{}</UpperBoundedRange>".format
BETWEEN = '<Range><LowerBound exclusiveBound="true">{}</LowerBound><UpperBound>{}</UpperBound></Range>'.format


@pytest.mark.parametrize(
    ("asked", "nodes", "cores", "memory"),
    [
        ({"TotalCPUCount": 6}, None, 6, None),
        ({"TotalCPUCount": 16, "IndividualCPUCount": 8, "TotalPhysicalMemory": 2**31}, 2, 8, 1024),
        ({"TotalCPUCount": 12, "TotalResourceCount": 3}, 3, 4, None),
        ({"TotalCPUCount": 9, "IndividualCPUCount": AT_MOST(8)}, 3, 3, None),
        ({"IndividualCPUCount": AT_MOST(8), "IndividualPhysicalMemory": AT_MOST("1.0E9")}, None, 1, 954),
        ({"IndividualCPUCount": f"<Exact>16.0</Exact>{BETWEEN(2, 'INF')}"}, None, 3, None),
    ],
)
def test_amounts(folder, asked, nodes, cores, memory):
    ad = ad_of(read(document(resources=amounts(**asked))))
    assert (ad.get("MinHosts"), ad["RequestCpus"], ad.get("RequestMemory")) == (nodes, cores, memory)


def test_requirements(folder):
    resources = """<CandidateHosts><HostName>north</HostName><HostName>a"b.example.org</HostName>
        </CandidateHosts>
        <CPUArchitecture><CPUArchitectureName>x86</CPUArchitectureName></CPUArchitecture><OperatingSystem>
        <OperatingSystemType><OperatingSystemName>Linux</OperatingSystemName></OperatingSystemType>
        </OperatingSystem>"""
    job = classads.ClassAd.from_json(ad_of(read(document(resources=resources))))

    def matches(**changes):
        place = {"Site": "north", "OpSys": "LINUX", "Arch": "X86_64", **changes}
        return job.evaluate("Requirements", classads.ClassAd.from_json(place))

    assert matches() is matches(Site="south", Host='a"b.example.org') is True
    assert matches(Site="south") is matches(OpSys="MACOS") is matches(Arch="aarch64") is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (document("<CPUTimeLimit>1</CPUTimeLimit>"), "line 3: <CPUTimeLimit> is not supported in <POSIXApp"),
        (document(rest='<x:Notify xmlns:x="urn:x"/>'), "line 6: <Notify> of 'urn:x' is not supported"),
        (document("<argument/>"), "did you mean <Argument>?"),
        (document(f'<Argument xmlns="{CORE}"/>'), "line 3: <Argument>: its namespace is"),
        (document('<Argument split="yes"/>'), "line 3: <Argument>: its attribute 'split' is not supported"),
        (
            document("<Executable>b</Executable>"),
            "line 3: <Executable>: only one is supported here, and line 2",
        ),
        (document("<Argument>" + "<a>" * 100_000), "line 3: <a> is not supported in <Argument>"),
        (document("<Argument>a & b</Argument>"), "line 3: this is not well-formed XML"),
        (document("<WallTimeLimit>1h</WallTimeLimit>"), "line 3: <WallTimeLimit>: '1h' is not an amount"),
        (document("<Input>in.txt</Input>"), "line 3: <Input>: the job's sandbox will have no 'in.txt'"),
        (document('<Output filesystemName="X">a</Output>'), "the file system 'X' is not known"),
        (document(program=" "), "line 2: <Executable>: it is empty"),
        (document(resources=amounts(TotalCPUCount="4")), "line 5: <TotalCPUCount> holds elements such as"),
        (document(resources=amounts(TotalCPUCount=BETWEEN(2, 2))), "it allows no amount above zero"),
        (document(resources=amounts(TotalCPUCount=7, TotalResourceCount=2)), "no number of like nodes"),
        (document(resources="<ExclusiveExecution>1</ExclusiveExecution>"), "true is not supported"),
        (document(rest="<DataStaging/>"), "line 6: <DataStaging>: it has no <FileName>"),
        (document(rest=staged("../x", "in.txt")), "'../x' is not inside the job's working directory"),
        (document(rest=staged("x", "absent")), "line 6: transfer_input_files: there is no file"),
        (document(rest=staged("x", "file://host/x")), "names the host 'host'"),
        (document(rest=staged("x", "a%2Cb")), "has a comma"),
        (document(rest=staged("x", "a%00b")), "has a NUL byte"),
        (
            document(rest=staged("x", target="y", flag="append")),
            "line 6: <CreationFlag>: append is supported only",
        ),
        (document(rest=staged("x", target="y") + staged("x", target="z")), "line 7: <Target>: 'x' has one"),
        (document(rest=staged("x", "in.txt") + staged("y", "in.txt")), "it is also staged as 'x'"),
        ('<!DOCTYPE a [<!ENTITY b "c">]>\n' + document(), "line 1: a DOCTYPE is not allowed"),
        ('<?xml version="1.0" encoding="klingon"?>' + document(), "its encoding is not supported"),
        ("<html/>", "this is not a JSDL document"),
        (document(" " * 2**20), "larger than the limit of 1 MiB"),
    ],
    ids=lambda value: value[:30] if len(value) < 90 else "",
)
def test_refusals_name_the_element_and_its_line(folder, text, message):
    with pytest.raises(SubmitError, match=re.escape(message)):
        ad_of(read(text))


def test_a_document_is_known_however_it_was_saved(tmp_path, monkeypatch):
    text = (EXAMPLE / "words.jsdl").read_text()
    clean = ad_of(Description.read("words.jsdl", directory=EXAMPLE))
    for name, data in {
        "windows.XML": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.jsdl": text.replace("UTF-8", "UTF-16").encode("utf-16"),
        "job.txt": text.encode("utf-8-sig"),
    }.items():
        (tmp_path / name).write_bytes(data)
        assert ad_of(Description.read(tmp_path / name, directory=EXAMPLE)) == clean
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert ad_of(Description.read("-", directory=EXAMPLE)) == clean


def test_an_input_cannot_be_renamed_out_of_the_sandbox(describe):
    with pytest.raises(SubmitError, match="not a name inside the job's sandbox"):
        ad_of(describe('transfer_input_files = in.txt\ntransfer_input_remaps = "in.txt = a/../../b"\nqueue'))
