"""`python -m cljax.report`: compares finished runs."""

import sys

from cljax.reporting.report_cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
