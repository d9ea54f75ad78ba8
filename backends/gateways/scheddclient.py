"""A process that makes calls to a schedd with HTCondor's own library: `FOLDER SCHEDD POOL [CREDENTIAL]`.

The library blocks, keeps its settings in globals and exits on some errors, so it is kept out of the helper.
It also writes a job's outputs wherever the schedd says, so this process may write only in FOLDER.
"""

from __future__ import annotations

import asyncio
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from backends.gateways.confinement import confine
from gahp.messages import Code
from gahp.server import Failure, GahpCommand, serve_stdin
from glidein import logs

_PASSING = re.compile(r"failed to connect|communicat|timed? ?out|CEDAR|SECMAN|fetch ads", re.I)
_SLOT = ["Machine", "State", "Cpus", "TotalCpus", "TotalMemory", "TotalGpus", "OpSys", "Arch"]


class Calls:
    def __init__(self, folder: str, name: str, pool: str, credential: str = "") -> None:
        import htcondor2

        self._condor, self._name, self._pool = htcondor2, name, pool
        self._folder, self._credential = Path(folder), credential
        self._located: Any = None
        self._unspooled: dict[str, Any] = {}
        htcondor2.param["ENABLE_URL_TRANSFERS"] = "false"
        # A job's proxy is already a delegated copy. Delegating it again fails at a 23.9 schedd with a recent
        # OpenSSL, which cannot make the signing request. So it is sent as it is, and never in the clear.
        htcondor2.param["DELEGATE_JOB_GSI_CREDENTIALS"] = "false"
        htcondor2.param["SEC_CLIENT_ENCRYPTION"] = "REQUIRED"

    async def answer(self, payload: str) -> list[str]:
        verb, arguments = json.loads(payload)
        try:
            self._present_credential()
            return [json.dumps(getattr(self, verb)(*arguments))]
        except OSError as error:
            raise Failure(f"{error.filename}: {error.strerror}", Code.LOCAL_FAULT) from None
        except (self._condor.HTCondorException, ValueError) as error:
            raise self._diagnose(str(error)) from None

    def _diagnose(self, text: str) -> Failure:
        """Classify the library's error. It was a refusal only if the schedd still answers."""
        location, self._located = self._located, None  # a schedd that restarts can have a new address
        if location is None:  # it says the same of a collector that is down and one that refuses us
            text = f"the pool {self._pool} does not answer, or does not take our credential"
            return Failure(text, Code.UNREACHABLE)
        try:
            self._condor.ping(location, "WRITE")
        except self._condor.HTCondorException:
            text = f"the schedd {self._name} does not answer, or does not take our credential: {text}"
            return Failure(text, Code.UNREACHABLE)
        return Failure(text, Code.UNREACHABLE if _PASSING.search(text) else Code.FAULT)

    def _present_credential(self) -> None:
        """Have the library use our credential. With none, it uses the user's HTCondor settings."""
        if not self._credential:
            return
        settings = self._condor.param
        if b"-----BEGIN" in Path(self._credential).read_bytes():
            os.environ["X509_USER_PROXY"] = self._credential
            settings["AUTH_SSL_USE_CLIENT_PROXY_ENV_VAR"] = "true"
            settings["SEC_CLIENT_AUTHENTICATION_METHODS"] = "SSL"
            return
        # It may be either kind of token. IDTOKENS are only ever looked for in a folder.
        tokens = self._folder / "tokens"
        if os.path.realpath(tokens / "token") != os.path.realpath(self._credential):
            tokens.mkdir(mode=0o700, exist_ok=True)
            (draft := self._folder / f"token.{os.getpid()}").symlink_to(self._credential)
            draft.replace(tokens / "token")
        settings["SEC_TOKEN_DIRECTORY"] = settings["SEC_TOKEN_SYSTEM_DIRECTORY"] = str(tokens)
        settings["SCITOKENS_FILE"] = self._credential
        settings["SEC_CLIENT_AUTHENTICATION_METHODS"] = "IDTOKENS, SCITOKENS"

    @property
    def _location(self) -> Any:
        if self._located is None:
            self._located = self._condor.Collector(self._pool).locate(
                self._condor.DaemonType.Schedd, self._name
            )
        if self._located is None:
            raise Failure(f"the pool {self._pool} lists no schedd {self._name}", Code.UNREACHABLE)
        return self._located

    @property
    def _schedd(self) -> Any:
        return self._condor.Schedd(self._location)

    def describe(self) -> dict[str, Any]:
        self._condor.ping(self._location, "WRITE")
        slots = self._condor.Collector(self._pool).query(
            self._condor.AdType.Startd, "DynamicSlot =!= true", _SLOT
        )
        return {"version": str(self._location["CondorVersion"]), "slots": _plain(slots, _SLOT)}

    def submit(self, tag: str, commands: dict[str, str]) -> int:
        os.chdir(self._folder / tag)  # a description cannot quote the name of its folder
        result = self._schedd.submit(self._condor.Submit(commands), count=1, spool=True)
        self._unspooled[tag] = result
        return int(result.cluster())

    def spool(self, tag: str) -> bool:
        """False unless this process submitted the job, and has not tried yet."""
        if (result := self._unspooled.pop(tag, None)) is None:
            return False
        self._schedd.spool(result)
        return True

    def forget(self, tags: list[str]) -> None:
        for tag in tags:
            self._unspooled.pop(tag, None)

    def query(self, constraint: str, names: list[str]) -> list[dict[str, Any]]:
        return _plain(self._schedd.query(constraint, names), names)

    def remove(self, constraint: str, reason: str) -> None:
        self._schedd.act(self._condor.JobAction.Remove, constraint, (reason, None))

    def edit(self, constraint: str, name: str, value: str) -> None:
        if self._schedd.query(constraint, ["ClusterId"], limit=1):  # editing no job is an error
            self._schedd.edit(constraint, name, value)

    def retrieve(self, constraint: str) -> None:
        self._schedd.retrieve(constraint)

    def refresh(self, cluster: int, proxy: str) -> None:
        self._schedd.refreshGSIProxy(cluster, 0, proxy, 0)


def _plain(ads: list[Any], names: list[str]) -> list[dict[str, Any]]:
    """Only texts and numbers. HTCondor's `Undefined` is an enumeration, and so would pass for a number."""
    rows = ({name: ad.eval(name) for name in names if name in ad} for ad in ads)
    return [{name: value for name, value in row.items() if type(value) in (str, int, float)} for row in rows]


async def _refuse(payload: str) -> list[str]:
    raise Failure(
        "this kernel has no Landlock, so the schedd could write any file of yours; "
        "if you trust it with that, give the site `settings = { unconfined = true }`"
    )


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # the library prints
    warnings.simplefilter("ignore")
    logs.configure("schedd client %(process)d")
    folder, if_unconfined, *address = sys.argv[1:]
    os.makedirs(folder, mode=0o700, exist_ok=True)
    calls = Calls(folder, *address)
    answer = calls.answer if confine(folder) or if_unconfined == "go on" else _refuse
    try:
        with open(replies, "wb") as pipe:
            asyncio.run(serve_stdin({"CALL": GahpCommand(answer, arguments=1)}, pipe))
    except (BrokenPipeError, KeyboardInterrupt):
        os._exit(1)


if __name__ == "__main__":
    main()
