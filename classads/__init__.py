"""HTCondor's ClassAd language: parse, evaluate, print and match."""

from classads.ad import ClassAd, Expr, from_json, parse
from classads.extension import register_function
from classads.jsonform import to_json
from classads.lexer import ParseError
from classads.matching import matches, rank
from classads.printer import quote
from classads.values import ERROR, UNDEFINED

__all__ = [
    "ERROR",
    "UNDEFINED",
    "ClassAd",
    "Expr",
    "ParseError",
    "from_json",
    "matches",
    "parse",
    "quote",
    "rank",
    "register_function",
    "to_json",
]
