from glidein.allocation import launchers


def test_pbsdsh_is_kept_from_reading_the_startds_options(monkeypatch, tmp_path):
    """No real PBS runs here. Its manual asks for the double dash on Linux."""
    (nodes := tmp_path / "nodes").write_text("a\na\nb\nb\n")
    monkeypatch.delenv("SLURM_JOB_NUM_NODES", raising=False)
    monkeypatch.setenv("PBS_NODEFILE", str(nodes))
    assert launchers(["python3", "-I"]) == [["pbsdsh", "-n", index, "--", "python3", "-I"] for index in "02"]
