"""Turns a resolved `Config` into data sets and streams."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from cljax import data
from cljax.checks import InputError
from cljax.data import Dataset, Domain, Schema, Stream
from cljax.data.catalogue import named
from cljax.data.datasets import subsampled, with_validation_classes
from cljax.data.labelling import part_of
from cljax.data.schema.form import Encode
from cljax.data.splits import VAL
from cljax.experiment.config import Config
from cljax.io import migrations
from cljax.model import staging
from cljax.model.encoding import encode_of
from cljax.model.kept_tests import KeptTests
from cljax.model.resolution import dataset_names
from cljax.model.staging import VIEWS, scenario_of, schema_of


def datasets_of(
    config: Config,
    data_dir: str | None,
    *,
    announce: Callable[[Schema], object] | None = None,
    resuming: Schema | None = None,
) -> list[Dataset]:
    """The data sets, in the order of their stages. `data.read` describes the keywords."""
    sources = config.sources or dataset_names(config.preset, config.settings)
    named.check_available([source for source in sources if named.is_name(source)], data_dir)
    record = resuming.encoder if resuming else None
    encode = encode_of(config, record, cache=config.general("keep_tests"))
    examples = config.settings.get("examples", 0)
    if not (config.sources or encode or config.ordered or sources[0] in named.AS_FILES):
        return [_dataset(name, data_dir, examples) for name in sources]
    # Pixels must be turned or shuffled before an encoder sees them.
    later = encode if scenario_of(config) in VIEWS else None
    read: Callable[..., tuple[Schema, list[Dataset]]] = functools.partial(
        data.read,
        data_dir=data_dir,
        encode=None if later else encode,
        examples=examples,
        announce=announce,
        resuming=resuming,
        **reading_of(config),
    )
    if config.sources:
        datasets = read(sources)[1]
    else:  # A benchmark's data sets keep their own numbering of classes.
        found = {name: read([name])[1] for name in dict.fromkeys(sources)}
        datasets = [each for name in sources for each in found[name]]
    least = 1 if datasets[0].indicators is not None else 2
    if datasets[0].targets is None and len(datasets[0].class_names) < least:
        raise InputError(f"every example of {datasets[0].name} has one label: check the labels")
    if scenario_of(config) != "whole" and len(datasets) > 1:
        raise InputError(f"--scenario cuts one source into stages, and {sources[0]} has domains")
    if later:
        datasets = _encoded(staging.cut(config, datasets, config.seeds[0], config.seeds[0]), later)
    return _in_first_units(config, datasets) if config.begun else datasets


def reading_of(config: Config) -> dict[str, Any]:
    """The options with which `data.read` reads this experiment's sources."""
    if not config.sources:
        return {"ordered": config.ordered, "standardize": config.ordered}
    return config.reading() | ({"smallest_tested": 2} if config.begun else {})


def _in_first_units(config: Config, datasets: Sequence[Dataset]) -> list[Dataset]:
    """The data sets of a run that an earlier release began, in the units that it gave them."""
    problem = migrations.first_problem(datasets[0], descends=config.needs.optimizer)
    schema = Schema.from_json(migrations.with_scalings(schema_of(datasets[0]).to_json(), problem))
    done = {each: replace(each, schema=schema) for each in datasets}
    return [done[each] for each in datasets]


def _encoded(domains: Sequence[Domain], encode: Encode) -> list[Dataset]:
    """Each view of a data set, as a data set of what the encoder makes of it."""
    done = []
    for domain in domains:
        source = domain.dataset
        view = replace(source, name=domain.name, x=domain.viewed(source.x))
        options = asdict(schema_of(source).options)
        done.append(
            replace(data.read([view], encode=encode, **options)[1][0], split_made=source.split_made)
        )
    return done


@functools.lru_cache(maxsize=8)
def _dataset(name: str, data_dir: str | None, examples: int) -> Dataset:
    loaded = data.load(name, data_dir, standardize=False)
    return subsampled(loaded, examples=examples) if examples else loaded


def validating(config: Config, datasets: Sequence[Dataset]) -> list[Dataset]:
    """The data sets with a validation split, if the experiment reports on one and they lack it."""
    if config.settings["test_split"] == "test":
        return list(datasets)
    if config.ordered and not any(each.split.any() for each in datasets):
        # Settings for a stream in time are chosen on its start, so as not to learn from its future.
        return [part_of(datasets[0], np.arange(-(-len(datasets[0].y) // 10)))]
    with_split: Any = data.with_validation if config.family == "stream" else with_validation_classes
    done = {d: d if VAL in d.split else with_split(d) for d in dict.fromkeys(datasets)}
    return [done[each] for each in datasets]


def stream_of(
    config: Config, datasets: Sequence[Dataset], seed: int, earlier: KeptTests | None = None
) -> Stream:
    """The stream of a run's data. It also tests on the `earlier` runs' domains."""
    if scenario_of(config) in VIEWS and config.general("encoder"):
        domains = list(map(data.whole, datasets))
    else:
        domains = staging.cut(config, datasets, seed, config.seeds[0])
    if config.begun.get("numbered") and scenario_of(config) == "splits":
        every = data.whole(datasets[0]).classes
        domains = [
            replace(d, name=migrations.numbered_name(d.name, d.classes, every)) for d in domains
        ]
    earlier = earlier or KeptTests()
    return staging.stream_of(config, domains, seed, earlier.domains, earlier.learnt)


def varies_by_seed(config: Config) -> bool:
    """Whether a run's seeds are tested on different inputs."""
    is_drawn = scenario_of(config) in ("rotations", "permutations")
    return is_drawn and not config.general("encoder") and len(config.seeds) > 1
