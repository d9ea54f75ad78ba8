"""Each configuration goes to real `ssh` and to `grid site add`. We log in wherever it does."""

import os
import shutil
import subprocess

import pytest

from tests.e2e.ssh_user import keygen
from tests.testbeds import Sshd

HOST = "HostName 127.0.0.1\nPort {port}\nUser {user}\n"
KNOWN = "UserKnownHostsFile {folder}/known\n"
KEY = "IdentityFile {folder}/key\n"
PLAIN = HOST + KNOWN + KEY
GATE = "\nHost gate\n" + PLAIN

WORKING = {
    "plain": PLAIN,
    "equals signs, quotes and any case": 'hostname="127.0.0.1"\nPORT={port}\nuser = {user}\n' + KNOWN + KEY,
    "Windows line ends": PLAIN.replace("\n", "\r\n"),
    "an include with a pattern": "Include {folder}/conf.d/*",
    "a negated pattern": "Host !site *\nPort 1\nHost *\n" + PLAIN,
    "Match exec": 'Match exec "test %n = site"\n' + PLAIN,
    "Match final": HOST + KNOWN + "Match final host 127.0.0.1\n" + KEY,
    "tokens in a key's name": HOST + KNOWN + "IdentityFile {folder}/%r@%h",
    "%k": HOST + KEY + "HostKeyAlias cluster\nUserKnownHostsFile {folder}/known-%k",
    "a variable in a key's name": HOST + KNOWN + "IdentityFile ${{KEYS}}/key",
    "a key that is missing, and then the right one": "IdentityFile /absent\n" + PLAIN,
    "a certificate that is missing": PLAIN + "CertificateFile /absent",
    "a certificate": HOST + KNOWN + "IdentityFile {folder}/other\nCertificateFile {folder}/signed",
    "a certificate for a key in the agent":
        HOST + KNOWN + "IdentityAgent {folder}/other-agent\nCertificateFile {folder}/signed",
    "IdentityAgent with a path": HOST + KNOWN + "IdentityAgent {folder}/agent",
    "IdentityAgent with a variable": HOST + KNOWN + "IdentityAgent $OUR_AGENT",
    "IdentityAgent none": PLAIN + "IdentityAgent none",
    "the public half of the agent's key":
        HOST + KNOWN + "IdentityAgent {folder}/agent\nIdentityFile {folder}/half.pub\nIdentitiesOnly yes",
    "a PKCS#11 provider that has no key": PLAIN + "PKCS11Provider /usr/lib/softhsm/libsofthsm2.so",
    "a PKCS#11 provider that is missing": PLAIN + "PKCS11Provider /absent.so",
    "ProxyCommand": "Host site\nProxyCommand ssh -F {config} -W %h:%p gate\n" + PLAIN + GATE,
    "ProxyCommand with a shell's syntax":
        "Host site\nProxyCommand ssh -F \"$KEYS/config\" -W '[%h]:%p' gate 2>/dev/null\n" + PLAIN + GATE,
    "ProxyCommand none": "ProxyCommand none\nProxyJump absent\n" + PLAIN,
    "ProxyJump": "Host site\nProxyJump gate\n" + PLAIN + GATE,
    "ProxyJump as a URL, twice": "Host site\nProxyJump ssh://{user}@gate:{port},gate\n" + PLAIN + GATE,
    "hashed known hosts": HOST + KEY + "UserKnownHostsFile /absent {folder}/hashed",
    "the system's known hosts": HOST + KEY + "UserKnownHostsFile none\nGlobalKnownHostsFile {folder}/known",
    "KnownHostsCommand": HOST + KEY + "UserKnownHostsFile none\nKnownHostsCommand /bin/cat {folder}/known",
    "new keys accepted, and not kept":
        HOST + KEY + "StrictHostKeyChecking accept-new\nUserKnownHostsFile /dev/null",
    "a terminal and a command": PLAIN + "RequestTTY force\nRemoteCommand true",
    "a local command that prints": PLAIN + "PermitLocalCommand yes\nLocalCommand echo hello",
    "forwardings": PLAIN + "ForwardAgent yes\nLocalForward {folder}/forward 127.0.0.1:{port}",
    "a control socket that is not up": PLAIN + "ControlMaster auto\nControlPath {folder}/%C",
    "algorithms": PLAIN + "Ciphers aes256-ctr\nMACs -*-etm*\nKexAlgorithms curve25519-sha256",
    "another system's keyword": "IgnoreUnknown UseKeychain\nUseKeychain yes\n" + PLAIN,
    "BatchMode, and silence": PLAIN + "BatchMode yes\nLogLevel QUIET\nCompression yes",
}  # fmt: skip
FAILING = {
    "an unknown host": HOST + KEY + "UserKnownHostsFile /dev/null",
    "another key": HOST + KNOWN + "IdentityFile {folder}/other",
    "a misspelt keyword": PLAIN + "HostNam x",
}


@pytest.fixture(scope="module")
def site(module_grid):
    """The server, with keys and agents. The manager starts before the shell has their variables."""
    folder = module_grid.folder
    for name in ("authority", "other"):
        keygen("-t", "ed25519", "-N", "", "-f", folder / name)
    module_grid("daemon", "start")
    module_grid.env |= {"KEYS": str(folder), "OUR_AGENT": str(folder / "agent")}
    with Sshd(f"TrustedUserCAKeys {folder}/authority.pub") as sshd:
        for name in ("key", f"{sshd.user}@127.0.0.1"):
            shutil.copy(sshd.key, folder / name)
        shutil.copy(f"{sshd.key}.pub", folder / "half.pub")
        keygen("-s", folder / "authority", "-I", "user", "-n", sshd.user, folder / "other.pub")
        (folder / "other-cert.pub").rename(folder / "signed")
        known = (sshd.folder / "known_hosts").read_text()
        for name in ("known", "hashed"):
            module_grid.write(name, known)
        keygen("-H", "-f", folder / "hashed")
        module_grid.write("known-cluster", f"cluster {known.partition(' ')[2]}")
        module_grid.write("conf.d/site", PLAIN.format(port=sshd.port, user=sshd.user, folder=folder))
        for agent, key in (("agent", "key"), ("other-agent", "other")):  # they end with the researcher
            subprocess.run(
                ["ssh-agent", "-a", folder / agent],
                env=module_grid.env,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            subprocess.run(
                ["ssh-add", "-q", folder / key],
                env=os.environ | {"SSH_AUTH_SOCK": str(folder / agent)},
                check=True,
            )
        yield sshd


@pytest.mark.testbed
@pytest.mark.parametrize("name", WORKING | FAILING)
def test_we_log_in_wherever_ssh_does(module_grid, site, name):
    grid, config = module_grid, module_grid.folder / "config"
    config.write_text(
        (WORKING | FAILING)[name].format(port=site.port, user=site.user, folder=grid.folder, config=config)
    )
    command = [] if "RemoteCommand" in config.read_text() else ["true"]
    theirs = subprocess.run(
        ["ssh", "-F", config, "site", *command],
        env=grid.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,
    )
    assert (theirs.returncode == 0) == (name in WORKING), theirs.stderr
    logins, ours = site.logins(), f"site{list(WORKING | FAILING).index(name)}"
    done = grid("site", "add", ours, "site", "--ssh-config", config, "--workdir", site.workdir, code=None)
    is_ready = done.returncode == 0 and grid.site(ours)["State"] == "ready"
    assert (is_ready, site.logins() > logins) == (name in WORKING,) * 2, done.stderr
    grid("site", "remove", ours, code=None)
