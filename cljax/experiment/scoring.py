"""A model's figures on other labelled data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cljax import data
from cljax.checks import InputError, listed
from cljax.data import Dataset
from cljax.data.labelling import part_of
from cljax.data.splits import TEST
from cljax.engine import api
from cljax.experiment.closing_table import counted, over_examples
from cljax.experiment.results_table import Table, cell
from cljax.model import building
from cljax.model.defaults import Values
from cljax.model.examples import Examples
from cljax.model.settings import flag
from cljax.model.spec import Spec
from cljax.model.trained import Trained


def table_of(model: Trained, sources: Sequence[str], data_dir: str | None, given: Values) -> Table:
    """A row for each domain. Data that bring their own split are tested on its test part.

    An episodic model with no support set is tested on episodes, as its run was.
    """
    in_episodes = model.spec.family == "episodic" and model.support is None
    if not in_episodes and (void := sorted(given.keys() - {"label_column"})):
        raise InputError(f"{flag(void[0])} is for an episodic model, with no --support")
    spec = model.spec.continued(given | {"keep_tests": False})
    whole: dict[str, Any] = {"split_by": None, "test_share": 0, "examples": 0}
    datasets = model.read(spec, sources, data_dir, resuming=model.schema, **whole)
    sentences = [
        f"Of {each.name}, only its test part was used." for each in datasets if TEST in each.split
    ]
    datasets = list(map(_tested_part, datasets))
    score = building.score_of(spec, model.schema)
    if in_episodes:
        rows = _over_episodes(model, spec, datasets)
    else:
        measure = "score" if score else "accuracy"
        figures = ([_judged(model, each).mean()] for each in datasets)
        rows = [over_examples(measure, f, len(d.y)) for f, d in zip(figures, datasets, strict=True)]
        if not score and (unknown := _unknown_classes(model, datasets)):
            sentences.append(f"The model has no class {listed(unknown)}: those count as wrong.")
    sentences.append(
        f"The score is the {score.name.replace('_', ' ')}." if score else "Figures are in percent."
    )
    cells = [[each.name, *row.values()] for each, row in zip(datasets, rows, strict=True)]
    return Table(["Domain", *rows[0]], cells, " ".join(sentences))


def _tested_part(dataset: Dataset) -> Dataset:
    """With no split, so that a stream draws on all of it."""
    if TEST in dataset.split:
        dataset = part_of(dataset, np.flatnonzero(dataset.split == TEST))
    return replace(dataset, split=np.zeros_like(dataset.split))


def _judged(model: Trained, dataset: Dataset) -> np.ndarray:
    """Whether each example's labels are all right, or else its score."""
    values = model.answer(model.schema.filled(Examples.of_dataset(dataset).x)).values
    if score := building.score_of(model.spec, model.schema):
        return np.asarray(score.function(values, dataset.targets))  # type: ignore[arg-type]
    names = np.array(dataset.class_names)
    if dataset.indicators is None:
        return values == names[dataset.y]
    pairs = zip(values, dataset.indicators, strict=True)
    return np.array([set(claimed) == set(names[true]) for claimed, true in pairs])


def _unknown_classes(model: Trained, datasets: Sequence[Dataset]) -> list[str]:
    found = set()
    for each in datasets:
        present = each.y if each.indicators is None else each.indicators.any(0)
        found |= set(np.array(each.class_names)[present].tolist())
    return sorted(found - set(model.class_names))


def _over_episodes(model: Trained, spec: Spec, datasets: Sequence[Dataset]) -> list[dict[str, str]]:
    values = spec.settings
    ways, shots = (values[f"test_{name}"] or values[name] for name in ("ways", "shots"))
    sizes = {"ways": ways, "shots": shots, "queries": values["test_queries"]}
    sizes |= {name: values[name] for name in ("test_queries", "test_episodes", "meta_batch")}
    stream = data.episode_stream(datasets, episodes=1, test_split="train", **sizes)
    score = building.score_of(spec, model.schema)
    learner = building.final_learner(replace(model.spec, settings=values), model.schema)
    found = api.evaluate(learner, model.state, stream, seed=model.seed, score=score)
    tested = counted(values["test_episodes"], "episode" if score else f"{ways}-way episode")
    heading = "Score" if score else "Accuracy"
    return [{"Tested on": tested, heading: cell(each, in_percent=not score)} for each in found]
