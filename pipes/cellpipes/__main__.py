"""`python -m cellpipes`."""

import sys

from cellpipes._cli import main

if __name__ == "__main__":
    sys.exit(main())
