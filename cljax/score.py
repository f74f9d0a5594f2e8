"""`python -m cljax.score`: tests a model on labelled data, and trains on nothing."""

import sys

from cljax.experiment.score_cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
