"""`python -m gridmanager MODULE [ARG...]` runs one of our own programs, such as a helper. See `imports`."""

import sys

from gridmanager import imports

imports.run(sys.argv.pop(1))
