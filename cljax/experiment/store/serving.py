"""Writes what a run's folder needs, beside its checkpoints and results, to be a MODEL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cljax.io import stored_models
from cljax.model import loading
from cljax.model.kept_tests import KeptTests
from cljax.model.ledger import Ledger


def write(
    path: Path, results: dict[str, Any], tests: Mapping[int, KeptTests], ledger: Ledger
) -> None:
    """The ledger, and for a learner of sums, each seed's model once it has learnt its `tests`."""
    if len(ledger):
        stored_models.write_arrays(path / stored_models.LEDGER, "ledger", ledger.to_arrays())
    for seed, own in tests.items():
        if own.withheld:
            model = loading.of_checkpoint(path, results, seed, allow_import=True, encoder=None)
            (path / stored_models.MODELS).mkdir(exist_ok=True)
            model.with_tests(own).save(stored_models.model_path(path, seed))


def write_tests(path: Path, tests: KeptTests) -> None:
    if len(tests):
        tests.write(path / stored_models.TESTS)
    else:
        (path / stored_models.TESTS).unlink(missing_ok=True)
