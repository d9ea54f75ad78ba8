"""Usage: condor_chirp fetch REMOTE LOCAL | put [-mode LETTERS] [-perm OCTAL] LOCAL REMOTE | remove REMOTE
| get_job_attr[_delayed] NAME | set_job_attr[_delayed] NAME VALUE | ulog TEXT"""

# A container's Python may run the job's copy of this file, so it imports nothing of ours.
import os
import re
import socket
import sys

_ERRORS = {-2: "a job may not use that", -3: "no such file or folder", -17: "the manager does not answer"}
_ERRORS.update({-4: "it exists", -5: "too large", -6: "no space", -11: "try again later", -13: "a folder"})
_ERRORS[-8] = "not valid; a value must be a short constant, with text in double quotes"
_COUNTS = {"fetch": 2, "put": 2, "remove": 1, "ulog": 1, "get_job_attr": 1, "set_job_attr": 2}


def main(verb: str = "", *words: str) -> None:
    options = {"-mode": "wct", "-perm": "777"}
    while verb == "put" and len(words) > 2 and words[0] in options:
        options[words[0]], words = words[1], words[2:]
    if len(words) != _COUNTS.get(verb.replace("_attr_delayed", "_attr")):
        sys.exit(__doc__)
    with open(os.environ["_CONDOR_CHIRP_CONFIG"]) as config:
        host, port, cookie = config.read().split()
    link = socket.create_connection((host, int(port))).makefile("rwb")

    def ask(*request: object, data: bytes = b"") -> int:
        escaped = (re.sub(rb"[\\\s]", rb"\\\g<0>", os.fsencode(str(word))) for word in request)
        link.write(b" ".join(escaped) + b"\n" + data)
        link.flush()
        result = int(link.readline() or -127)
        if result < 0:
            sys.exit(f"condor_chirp {verb} {' '.join(words)}: {_ERRORS.get(result, 'it failed')} ({result})")
        return result

    ask("cookie", cookie)
    if verb == "put":
        with open(0 if words[0] == "-" else words[0], "rb") as source:
            number, _ = ask("open", words[1], options["-mode"], int(options["-perm"], 8)), link.readline()
            for data in iter(lambda: source.read(1 << 20), b""):
                ask("write", number, len(data), data=data)
    elif verb == "fetch":
        data = link.read(ask("getfile", words[0]))
        with open(1 if words[1] == "-" else words[1], "wb") as target:
            target.write(data)
    elif text := link.read(ask("unlink" if verb == "remove" else verb, *words)):
        sys.stdout.buffer.write(text + b"\n")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, ValueError) as error:
        sys.exit(f"condor_chirp: {error}")
