"""`python -m cljax.report`: compares finished runs."""

import sys

from cljax.studies.report_cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
