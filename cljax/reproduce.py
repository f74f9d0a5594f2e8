"""`python -m cljax.reproduce`: makes the papers' tables and figures."""

import sys

from cljax.studies.papers.reproduce_cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
