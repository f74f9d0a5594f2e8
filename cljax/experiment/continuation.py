"""`--from`: each seed's model, made ready for a run's new data, less any examples to unlearn."""

import functools
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cljax.checks import InputError
from cljax.data import Dataset, Schema
from cljax.experiment.config import Config, Options
from cljax.experiment.console import Console
from cljax.experiment.reopening import load_run
from cljax.model import corrections, staging
from cljax.model.examples import Examples
from cljax.model.kept_tests import KeptTests
from cljax.model.ledger import RETIRED
from cljax.model.trained import Trained


def with_parent(config: Config, out: Path) -> Config:
    """The config with a hash of the model that it goes on from, for `--resume` to check."""
    path = Path(config.parent["run"])
    if out == path or path in out.parents:
        raise InputError(f"--from leaves {path} as it is: give another folder to --out")
    try:
        with (path / "results.json" if path.is_dir() else path).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): restore it") from error
    return replace(config, parent=config.parent | {"sha256": digest})


def parents(
    config: Config, options: Options, console: Console
) -> tuple[dict[int, Trained], KeptTests]:
    """Each seed's model and the earlier runs' tests, less any examples to subtract."""
    path = config.parent["run"]
    models: dict[int, Trained] = {}
    # The flags of any code that it names have been typed again.
    opening = {"allow_import": True, "encoder": config.general("encoder")}
    for seed in config.seeds:
        model = load_run(path, seed=seed, data_dir=options.data_dir, **opening)
        model.spec.check_continues_as(config)
        models[seed], tests = model.untested(console.warn if not models else lambda _: None)
    first = models[config.seeds[0]]
    known = f", which knows {len(first.class_names):,} classes" if first.class_names else ""
    console.say(f"going on from {path}{known}")
    for source in config.parent.get("subtract", ()):
        models, tests = _without(source, config, models, tests, console)
    return models, tests


def going_on(
    config: Config, options: Options, console: Console, resuming: Schema | None
) -> tuple[Config, list[Dataset], dict[int, Trained], KeptTests]:
    """The settled config, the new data sets, each seed's model, and the earlier runs' tests."""
    models, tests = parents(config, options, console)
    first = models[config.seeds[0]]
    reading: dict[str, Any] = {"announce": console.schema, "resuming": resuming}
    if config.begun:
        reading["smallest_tested"] = 2
    datasets = first.read(config, config.sources, options.data_dir, **reading)
    config = staging.fitted(config, datasets, is_first=False)
    models = {seed: model.going_on(config, datasets) for seed, model in models.items()}
    parent = config.parent | {"stages": first.stages, "steps": first.steps}
    config = replace(config, parent=parent, **models[config.seeds[0]].spec.room)
    return config, datasets, models, tests.beside(datasets)


def _without(
    source: str, config: Config, models: dict[int, Trained], tests: KeptTests, console: Console
) -> tuple[dict[int, Trained], KeptTests]:
    """An example that was held out was never learnt, so it is dropped from the tests instead."""
    first = models[config.seeds[0]]
    schema, known = first.schema, len(first.class_names)
    reading: dict[str, Any] = {"test_share": 0, "examples": 0, "resuming": schema}
    parts = first.read(config, [source], erasing=True, **reading)
    rows = functools.reduce(Examples.__add__, map(Examples.of_dataset, parts))
    if not schema.several:
        rows = replace(rows, y=np.where(rows.y < known, rows.y, RETIRED))
    elif unknown := parts[0].class_names[known:]:
        raise InputError(f"cannot subtract {source}: the model has no class {unknown[0]!r}")
    tests, is_test = tests.without(schema, rows)
    left = [Examples.of_dataset(domain.dataset) for domain in tests.domains]
    learnt, done = np.flatnonzero(~is_test), {}
    for seed, model in models.items():
        try:
            model = corrections.subtracted(model, rows[learnt], learnt + 1)
        except InputError as error:
            raise InputError(f"cannot subtract {source}: {error}") from error
        done[seed] = corrections.pruned(model, rows, left)
    console.say(
        f"{Path(source).name}: {len(learnt):,} examples are subtracted, and {is_test.sum():,} are "
        "dropped from the kept tests"
    )
    stay = done[config.seeds[0]].class_names
    gone = [number for number, name in enumerate(first.class_names) if name not in stay]
    return done, tests.without_classes(gone)
