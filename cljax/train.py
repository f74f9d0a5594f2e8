"""`python -m cljax.train`: runs one method on one benchmark."""

import sys

from cljax.experiment.cli import main
from cljax.experiment.launch import launch

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(launch())
