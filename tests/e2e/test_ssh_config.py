"""The user's SSH configuration, keys and known hosts, against real OpenSSH."""

import shutil
import subprocess

import pytest

from tests.e2e.ssh_user import adding, assert_kept_secret, at_terminal, keygen, north, transports


@pytest.fixture
def sshd(make_sshd):
    return make_sshd()


@pytest.fixture
def agent(grid):
    """Adds a key to an agent of the user's."""
    socket = grid.root / "agent"
    grid.env["SSH_AUTH_SOCK"] = str(socket)
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE) as process:
        assert b"SSH_AUTH_SOCK" in process.stdout.readline()  # its socket exists before it listens
        yield lambda key: subprocess.run(["ssh-add", "-q", key], env=grid.env, check=True)
        process.terminate()


def edited(grid, sshd, old, new):
    text = sshd.ssh_config.read_text()
    assert old in text
    return grid.write("ssh_config", text.replace(old, new))


def fill_with_other_keys(grid, agent):
    for number in range(3):
        keygen("-t", "ed25519", "-N", "", "-f", grid.root / f"other{number}")
        agent(grid.root / f"other{number}")


@transports
def test_a_configuration_that_grew_over_years(grid, sshd, transport):
    folder = grid.folder / "my keys"
    folder.mkdir()
    shutil.copy(sshd.key, folder / f"{sshd.user}@127.0.0.1")
    known = shutil.copy(sshd.folder / "known_hosts", folder / f"known-{sshd.port}")
    keygen("-H", "-f", known)
    grid.write("conf.d/20-late", "Host site*\n  Port 1\n")
    grid.write("conf.d/10-early", f"Host other {sshd.alias}  # Ann's cluster\r\n  Port={sshd.port}\r\n")
    config = grid.write(
        "ssh_config",
        f"""
        IgnoreUnknown UseKeychain
        UseKeychain yes
        Include {grid.folder}/conf.d/*
        Match exec "test %n = elsewhere"
          User nobody
        Match originalhost site* exec "test %n = {sshd.alias}"
          hostname 127.0.0.1
          User {sshd.user}
        Match host 127.0.0.1
          IdentityFile {folder.parent}/lost_key
          IdentityFile "{folder}/%r@%h"
          UserKnownHostsFile "{folder}/known-%p"
        Host *
          IdentitiesOnly yes
          RequestTTY force
          RemoteCommand tmux attach
          Compression yes
          Ciphers ^aes256-ctr
          SetEnv LC_ONE="a b" LC_TWO=2
          ControlMaster auto
          ControlPath {grid.root}/%C
        """,
    )
    grid(*adding(sshd, transport, config))
    assert grid("run", "--", "id", "-un").stdout == f"{sshd.user}\n"
    assert sshd.logins() == 1


@transports
def test_the_configuration_in_the_home_folder(grid, sshd, transport):
    (grid.root / "home/.ssh").mkdir()
    shutil.copy(sshd.ssh_config, grid.root / "home/.ssh/config")
    grid("site", "add", "north", sshd.alias, "--workdir", sshd.workdir, "--transport", transport)
    assert north(grid)["State"] == "ready"


def test_a_computer_with_no_ssh_program(grid, sshd):
    grid.env["PATH"] = str(grid.folder)
    assert "cannot use the system's ssh" in grid(*adding(sshd, "ssh"), code=2).stderr
    config = grid.write("ssh_config", f"Host !other site*\nUser={sshd.user}\n{sshd.ssh_config.read_text()}")
    grid("site", "add", "north", sshd.alias, "--ssh-config", config, "--workdir", sshd.workdir)
    assert (north(grid)["State"], north(grid)["Transport"]) == ("ready", "asyncssh")


@transports
def test_a_proxy_command(grid, sshd, make_sshd, transport):
    gate = make_sshd()
    proxy = f"ProxyCommand=ssh -v -F $GATE_CONFIG -W %h:%p {gate.alias}\nHostName"
    grid.env["GATE_CONFIG"] = str(gate.ssh_config)
    grid(*adding(sshd, transport, edited(grid, sshd, "HostName", proxy)))
    assert grid("run", "--", "id", "-un").stdout == f"{sshd.user}\n"
    assert (gate.logins(), sshd.logins()) == (1, 1)


@transports
def test_two_jump_hosts(grid, sshd, make_sshd, transport):
    gates = [make_sshd(), make_sshd()]
    text = "".join(host.ssh_config.read_text() for host in [*gates, sshd])
    config = grid.write("ssh_config", f"{text}ProxyJump {gates[0].alias},{gates[1].alias}\n")
    grid(*adding(sshd, transport, config))
    assert [host.logins() for host in [*gates, sshd]] == [1, 1, 1]


@transports
@pytest.mark.parametrize("named", ["no key", "its public half"])
def test_a_key_that_only_the_agent_has(grid, make_sshd, agent, transport, named):
    sshd = make_sshd("MaxAuthTries 2")
    lines = ""
    if named == "its public half":
        fill_with_other_keys(grid, agent)
        lines = f"IdentityFile {shutil.copy(f'{sshd.key}.pub', grid.folder)}\nIdentitiesOnly yes"
    agent(sshd.key)
    grid(
        *adding(sshd, transport, edited(grid, sshd, f"IdentityFile {sshd.key}\n  IdentitiesOnly yes", lines))
    )
    assert north(grid)["State"] == "ready"


@transports
def test_an_encrypted_key(grid, sshd, transport):
    keygen("-p", "-a", "1", "-N", "open sesame", "-f", sshd.key)
    shown = at_terminal(grid, adding(sshd, transport), (f"{sshd.key}", "open sesame"))
    assert "Added north" in shown and "sesame" not in shown
    assert_kept_secret(grid, "sesame")


@transports
def test_an_encrypted_key_in_the_agent_needs_no_prompt(grid, sshd, agent, transport):
    agent(sshd.key)
    keygen("-p", "-a", "1", "-N", "open sesame", "-f", sshd.key)
    sshd.key.with_suffix(".pub").unlink()
    grid(*adding(sshd, transport))
    assert north(grid)["State"] == "ready"


@transports
def test_host_and_user_certificates(grid, make_sshd, transport):
    authority = grid.root / "authority"
    keygen("-t", "ed25519", "-N", "", "-f", authority)
    sshd = make_sshd(f"TrustedUserCAKeys {authority}.pub\nAuthorizedKeysFile none")
    keygen("-s", authority, "-I", "user", "-n", sshd.user, f"{sshd.key}.pub")
    (sshd.folder / "known_hosts").write_text(f"@cert-authority * {authority.with_suffix('.pub').read_text()}")
    with (sshd.folder / "sshd_config").open("a") as file:
        print(f"HostCertificate {sshd.host_key}-cert.pub", file=file)
    for name, code in (("another.example", 2), ("127.0.0.1", 0)):
        keygen("-s", authority, "-I", "host", "-h", "-n", name, f"{sshd.host_key}.pub")
        sshd.kill()
        sshd.start()
        assert ("host key" in grid(*adding(sshd, transport), code=code).stderr) == bool(code)
    assert sshd.logins() == 1


@transports
def test_an_encrypted_key_with_a_certificate_of_another_name(grid, make_sshd, transport):
    keygen("-t", "ed25519", "-N", "", "-f", authority := grid.root / "authority")
    sshd = make_sshd(f"TrustedUserCAKeys {authority}.pub\nAuthorizedKeysFile none")
    keygen("-s", authority, "-I", "user", "-n", sshd.user, f"{sshd.key}.pub")
    signed = shutil.move(f"{sshd.key}-cert.pub", grid.root / "signed")
    keygen("-p", "-a", "1", "-N", "open sesame", "-f", sshd.key)
    config = edited(grid, sshd, "HostName", f"CertificateFile /absent\nCertificateFile {signed}\nHostName")
    assert "Added north" in at_terminal(grid, adding(sshd, transport, config), (f"{sshd.key}", "open sesame"))


@transports
def test_an_unknown_host_key_is_accepted_only_at_a_prompt(grid, sshd, transport):
    known = sshd.folder / "known_hosts"
    key = known.read_text().split()[2]
    known.write_text("")
    command = adding(sshd, transport)
    assert "in a terminal" in grid(*command, input="yes\n", code=2).stderr
    assert "not accepted" in at_terminal(grid, command, ("(yes/no", "no"), code=2)
    assert (known.read_text(), sshd.logins(), north(grid)) == ("", 0, None)
    assert "SHA256:" in at_terminal(grid, command, ("(yes/no", "yes"))
    assert key in known.read_text()
    sshd.run("true")  # OpenSSH reads the new line


@transports
def test_a_jump_hosts_unknown_key_is_not_accepted_silently(grid, sshd, make_sshd, transport):
    gate = make_sshd()
    (gate.folder / "known_hosts").write_text("")
    text = f"{gate.ssh_config.read_text()}{sshd.ssh_config.read_text()}"
    config = grid.write("ssh_config", f"{text}ProxyJump {gate.alias}\n")
    assert f"{gate.port} is not known" in grid(*adding(sshd, transport, config), code=2).stderr
    assert gate.logins() == 0


@pytest.mark.parametrize(
    ("transport", "kind"), [("asyncssh", "ed25519"), ("asyncssh", "ecdsa"), ("ssh", "ed25519")]
)
def test_a_changed_host_key_is_never_accepted(grid, sshd, transport, kind):
    keygen("-t", kind, "-N", "", "-f", grid.root / "old")
    (sshd.folder / "known_hosts").write_text(f"[127.0.0.1]:{sshd.port} {(grid.root / 'old.pub').read_text()}")
    shown = at_terminal(grid, adding(sshd, transport), code=2)
    assert "has changed" in shown and f"ssh-keygen -R '[127.0.0.1]:{sshd.port}'" in shown
    assert sshd.logins() == 0


@transports
def test_a_revoked_host_key_is_refused(grid, sshd, transport):
    known = sshd.folder / "known_hosts"
    known.write_text(f"{known.read_text()}@revoked {known.read_text()}")
    assert "is revoked" in at_terminal(grid, adding(sshd, transport), code=2)
    assert sshd.logins() == 0


@transports
def test_adding_says_what_is_wrong(grid, make_sshd, transport):
    sshd = make_sshd()

    def refusal(*options, config=None, server=sshd):
        said = grid(*adding(server, transport, config), *options, code=2).stderr
        assert "[sites" not in "".join(path.read_text() for path in grid.home.glob("config.toml"))
        return " ".join(said.split())

    assert "line 2" in refusal(config=edited(grid, sshd, "HostName", "HostNam"))
    assert "no-such-proxy" in refusal(config=edited(grid, sshd, "User ", "ProxyCommand no-such-proxy\nUser "))
    assert "cannot write in /proc/grid" in refusal("--workdir", "/proc/grid")
    assert "NO_SCRATCH: is not set at the site" in refusal("--workdir", "$NO_SCRATCH/grid")
    assert "Account expired" in refusal(server=make_sshd("ForceCommand echo Account expired"))
    stopped = make_sshd()
    stopped.kill()
    assert "Connection refused" in refusal(server=stopped)


@transports
def test_adding_with_a_key_that_the_site_does_not_know(grid, sshd, transport):
    (sshd.folder / "authorized_keys").write_text("")
    assert "accepted none of your SSH keys" in at_terminal(grid, adding(sshd, transport), code=2)
    assert north(grid) is None
