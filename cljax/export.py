"""`python -m cljax.export`: writes a finished run's predictor, to run without cljax."""

import sys

from cljax.model.commands import export as main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
