"""`python -m cljax.predict`: labels files, folders and tables with a finished run."""

import sys

from cljax.model.commands import predict as main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
