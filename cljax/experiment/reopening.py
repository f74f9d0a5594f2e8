"""`load_run`: a MODEL, and for a named benchmark's run, the tests that its folder lacks."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from cljax.checks import InputError
from cljax.experiment import build_data
from cljax.experiment.stored_settings import request_of, stored_config
from cljax.io import stored_models
from cljax.model import loading
from cljax.model.kept_tests import KeptTests
from cljax.model.trained import Trained


def load_run(
    path: str | os.PathLike[str],
    *,
    seed: int | None = None,
    allow_import: bool = False,
    encoder: Any = None,
    data_dir: str | None = None,
) -> Trained:
    """The model in a finished run's folder, or in a saved file. It needs none of its data.

    Args:
        seed: Which of the run's seeds; the first by default.
        allow_import: Import the user's own code that the model names, such as a `--model`. That
            runs it, so allow it only for a model that you trust.
        encoder: Where the model's encoder is now, if its folder has moved; or the function that
            a `Classifier` had for one.
        data_dir: Where a named benchmark's data are, for `train` to test on them again.
    """
    model, _ = loading.load(path, seed=seed, allow_import=allow_import, encoder=encoder)
    folder = Path(path).expanduser().resolve()
    if model.tested or not folder.is_dir():
        return model
    results = stored_models.read_results(folder)
    if results.get("sources"):
        return model
    tests = functools.cache(lambda: _benchmark_tests(results, data_dir))
    return replace(model, tested=lambda: (model, tests()))


def _benchmark_tests(results: dict[str, Any], data_dir: str | None) -> KeptTests:
    """There are none if they differ by seed, or if the data are no longer at hand."""
    config = stored_config(request_of(results))
    if build_data.varies_by_seed(config):
        return KeptTests()
    try:
        datasets = build_data.datasets_of(config, data_dir)
    except InputError:
        return KeptTests()
    found = KeptTests.of_stream(build_data.stream_of(config, datasets, config.seeds[0]))
    # The results name the domains as their own release did.
    names = dict(zip((d.name for d in found.domains), results["domains"], strict=False))
    domains = [replace(domain, name=names[domain.name]) for domain in found.domains]
    return KeptTests(domains, [names[name] for name in found.learnt if name in names])
