"""`use template : NAME(ARGUMENTS)`: submit commands that the user keeps beside config.toml."""

import functools
import re
from collections.abc import Iterator

from gridmanager.errors import Invalid, shown
from gridmanager.home import Home

from .sources import Sources

_USE = re.compile(r"\s*([\w-]+)\s*(?:\(((?:[^()]|\([^()]*\))*)\))?\s*,?", re.ASCII)
_ARGUMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\([^()]*\)|[^,])*""")
_PARAMETER = re.compile(r"\$\((\d)(?:([?+#])|:((?:[^()]|\([^()]*\))*))?\)")


def templates(category: str, text: str, sources: Sources) -> Iterator[tuple[str, list[str]]]:
    """The file and the lines of each template that a `use` statement names."""
    if category.lower() != "template" or not text or _USE.sub("", text):
        raise Invalid("write 'use template : NAME' or 'use template : NAME(ARGUMENT, ...)'")
    for name, arguments in _USE.findall(text):
        path = sources.once(f"template {name.lower()}", functools.partial(_find, name))
        yield path, [_filled(line, arguments.strip()) for line in sources.file(path)]


def _find(name: str) -> str:
    folder = Home.find().config.parent / "templates"
    known = {path.stem.lower(): path for path in sorted(folder.glob("*.sub"))}
    if name.lower() not in known:
        others = f"; there are {', '.join(path.stem for path in known.values())}" * bool(known)
        raise Invalid(f"there is no template {shown(name)}; put its commands in {folder / name}.sub{others}")
    return str(known[name.lower()])


def _filled(line: str, arguments: str) -> str:
    each, rests, position = [arguments], [arguments], 0
    while arguments and position <= len(arguments):
        found = _ARGUMENT.match(arguments, position)
        assert found
        each.append(found[0].strip())
        rests.append(arguments[position:].strip())
        position = found.end() + 1

    def value(parameter: re.Match[str]) -> str:
        number, mark, default = int(parameter[1]), parameter[2], parameter[3] or ""
        if mark == "#":
            return str(max(len(each) - max(number, 1), 0))
        text = "".join((rests if mark == "+" else each)[number : number + 1])
        return str(int(bool(text))) if mark == "?" else text or default

    return _PARAMETER.sub(value, line)
