"""Remote I/O by Chirp. A job's proxy and the manager talk through two files, each of one line of JSON.

OUTBOX  updates  [NUMBER, NAME, TEXT] for each that is not yet `seen`. One with no NAME is for the event log
        call     [ID, VERB, WORDS, BASE64], for as long as the job waits for its reply
INBOX   seen     the NUMBER of the last update that is committed
        reply    [ID, RESULT, BASE64]
"""

import contextlib
import errno
import json
import re
from typing import Any

import classads
from classads import parser, tree

OUTBOX, INBOX, CONFIG = "chirp.out", "chirp.in", "_CONDOR_CHIRP_CONFIG"
PIECE, LONGEST_MAIL, LONGEST_TEXT, MOST_UPDATES = 128 << 10, 1 << 20, 1024, 128
_ERRORS = """EACCES,EPERM,EROFS,ELOOP ENOENT EEXIST EFBIG,ENAMETOOLONG ENOSPC,EDQUOT ENOMEM EINVAL EMFILE
    EBUSY,ETXTBSY EAGAIN EBADF EISDIR ENOTDIR ENOTEMPTY EXDEV ETIMEDOUT"""  # Chirp's -2, -3 and so on
_RESULTS = {getattr(errno, e): -n for n, names in enumerate(_ERRORS.split(), 2) for e in names.split(",")}


def result_of(error: Exception) -> int:
    """Chirp's number for it, which a negative errno is already. All but an OSError come of a bad request."""
    number = (error.errno or 0) if isinstance(error, OSError) else errno.EINVAL
    return number if number < 0 else _RESULTS.get(number, -127)


def opened(mail: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):  # it may be half written
        return dict(json.loads(mail[:LONGEST_MAIL]))
    return {}


def checked_value(name: str, text: str, reserved: str) -> Any:
    """In JSON form. It must be a constant, as the manager would evaluate anything else again and again."""
    if re.fullmatch(reserved, name, re.I) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.A):
        raise PermissionError(errno.EACCES, name)
    if len(text.encode()) <= LONGEST_TEXT and not any(
        node.kind in (tree.NAME, tree.ROOT, tree.CALL) for node in tree.walk(parser.parse_expression(text))
    ):
        value = classads.to_json(classads.parse(text).evaluate())
        if b"$$(" not in json.dumps(value, ensure_ascii=False).encode():
            return value
    raise ValueError(text)
