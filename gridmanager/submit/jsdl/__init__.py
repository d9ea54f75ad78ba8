"""JSDL 1.0 with the POSIX application, as submit commands. docs/reference/jsdl.md is its manual."""

from .job import translate

__all__ = ["translate"]
