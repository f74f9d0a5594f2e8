"""`python -m cljax.grid`: runs and compares methods over memory sizes, class orders and seeds."""

import sys

from cljax.studies.grid_cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
