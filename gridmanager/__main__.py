"""`python -m gridmanager MODULE [ARG...]` runs one of our own programs, such as a helper. See `imports`."""

import sys

from gridmanager import imports

if "." not in "".join(sys.argv[1:2]):
    sys.exit("this runs the manager's own programs; the command for users is `grid`")
imports.run(sys.argv.pop(1))
