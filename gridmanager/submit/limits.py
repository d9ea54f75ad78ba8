"""The limits that docs/reference/submit-files.md states."""

FILE_BYTES = 64 * 2**20
ITEM_LIST_BYTES = 512 * 2**20
INCLUDE_DEPTH = 20
INCLUDES = 10_000
MACRO_DEPTH = 64
VALUE_CHARACTERS = 4 * 2**20
JOBS = 10_000_000
SCRIPT_BYTES = 4 * 2**20
XML_BYTES = 2**20
