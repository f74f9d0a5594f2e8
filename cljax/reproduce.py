"""`python -m cljax.reproduce`: makes the papers' tables and figures."""

import sys

from cljax.reproduction.reproduce_cli import main

if __name__ == "__main__":
    sys.exit(main())
