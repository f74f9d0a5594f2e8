"""Opening a finished run, to predict with it, adapt it, or train it further."""

import functools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
import scipy.special

from cljax import data, frozen, plugins
from cljax.checks import InputError
from cljax.data import Dataset, arrays, sources
from cljax.data.catalogue import named
from cljax.engine import api
from cljax.experiment import build_data, build_learner
from cljax.experiment.config import CODE, Config, resolve, settings_of
from cljax.experiment.problem import Problem
from cljax.experiment.store import checkpoints, folder
from cljax.types import Batch, Episode, Learner, Prediction, Stage, State

_BATCH = 500
_FINAL = Stage(index=0, start=0, steps=1, step=0)


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What a trained run says of N inputs.

    Attributes:
        values: The likeliest class's name [N], or a regression's mean [N, T].
        probabilities: Over the run's `class_names` [N, classes]. None for a regression.
        entropy: Of those, in nats: the whole uncertainty [N]. None for a regression.
        disagreement: The part that comes from a mixture's components differing [N]. It is the
            mutual information, or a regression's variance between components.
        weights: The components' weights [C].
    """

    values: np.ndarray
    probabilities: np.ndarray | None
    entropy: np.ndarray | None
    disagreement: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Trained:
    """A learner and its state, with what it knows of its data. `load_run` makes one.

    Attributes:
        class_names: What its outputs mean: the data's classes, or the support set's.
        result: That of the last `train`, if there was one.
    """

    learner: Learner
    state: State = field(repr=False)
    class_names: tuple[str, ...]
    result: api.Result | None = field(default=None, repr=False)
    _config: Config = field(repr=False)
    _problem: Problem = field(repr=False)
    _support: Batch | None = field(default=None, repr=False)

    def predict(self, x: npt.ArrayLike) -> Answer:
        """Takes inputs [N, ...] in any form that `data.dataset` does. Images are resized."""
        inputs, episodic = self._inputs(x), self._config.family == "episodic"
        if episodic and self._support is None:
            raise InputError("an episodic run predicts from a support set: call adapt(x, y) first")
        size = len(inputs) if episodic else _BATCH  # Transductive batch norm must see them all.
        parts = [
            _predict(self.learner, self.state, inputs[start : start + size], self._support)
            for start in range(0, len(inputs), size)
        ]
        outputs = np.concatenate([part.outputs for part in parts], axis=1)
        return _answer(outputs, np.asarray(parts[0].weights), self.class_names)

    def adapt(self, x: npt.ArrayLike, y: npt.ArrayLike) -> "Trained":
        """An episodic run that predicts from this support set. Labels may be any values."""
        if self._config.family != "episodic":
            raise InputError(f"{self._config.method} does not adapt to a support set: use train")
        inputs, y, names = self._inputs(x), np.asarray(y), self.class_names
        if y.shape[:1] != inputs.shape[:1]:
            raise InputError(f"the support set has {len(inputs)} inputs, but labels {y.shape}")
        if self._problem.schema.regression:
            y = arrays.inputs_from("the support set's targets", y.astype(float), images=False)
        else:
            y, names = arrays.labels_from("the support set", y)
        needed, outputs = len(names) or y.shape[1], self._problem.outputs
        if needed > outputs or (not names and needed < outputs):
            raise InputError(f"the support set needs {needed} outputs, and the run has {outputs}")
        support = Batch(x=inputs, y=y, mask=np.ones(len(y), bool))
        return replace(self, class_names=names, _support=support)

    def train(
        self, source: Dataset | str | os.PathLike[str], *, seed: int = 0, **settings: Any
    ) -> "Trained":
        """Goes on with one more stage, and tests on it. The run's folder is not changed.

        Args:
            settings: Changes to the run's, such as `epochs=3` or `learning_rate=0.01`.
        """
        config, problem, names = self._config, self._problem, self.class_names
        resolve(config.method, config.benchmark, sources=config.sources, given=settings)
        alone = {"scenario": "whole", "held_out": "none", "order": "sequential", "pieces": 1}
        config = config.with_settings(alone | settings)
        if not isinstance(source, Dataset):
            reading = build_data.reading_of(config)
            reading["regression"] = problem.schema.regression
            source = data.load(source, **reading)
        if (source.targets is not None) != problem.schema.regression:
            raise InputError(f"only one of the run and {source.name} is a regression")
        classes = source.class_names
        if problem.class_names:
            classes = names = (*names, *(name for name in classes if name not in names))
            if len(names) > problem.outputs:
                raise InputError(
                    f"{source.name} brings the classes to {len(names)}, but the network has "
                    f"{problem.outputs} outputs: train it first with --spare-classes"
                )
        source = sources.conformed(
            source,
            problem.schema.shape,
            problem.schema.dtype,
            problem.schema.feature_names,
            classes,
        )
        source = replace(source, x=self._inputs(source.x))
        stream = build_data.stream_of(config, build_data.validating(config, [source]), seed)
        learner = build_learner.recipe_of(config, problem, -1)(_FINAL)
        kept = jax.eval_shape(learner.init, jax.random.key(0), _example(config, problem))
        if jax.tree.map(np.shape, kept) != jax.tree.map(np.shape, self.state):
            raise InputError(f"changing {', '.join(settings)} changes the shape of the run's state")
        options = {
            "task_free": config.settings["task_free"],
            "score": build_learner.score_of(config, problem),
        }
        result = api.run(learner, stream, seed=seed, state=self.state, **options)
        return replace(self, learner=learner, state=result.state, class_names=names, result=result)

    def _inputs(self, x: npt.ArrayLike) -> np.ndarray:
        x, problem = np.asarray(x), self._problem
        if not (x.ndim and x.size):
            raise InputError(f"inputs need the shape [N, ...] with N above 0, not {x.shape}")
        x = arrays.inputs_from("the inputs", x, images=len(problem.schema.shape) == 3)
        x = sources.conformed_inputs("the call", x, problem.schema.shape, problem.schema.dtype)
        return np.stack([named.stretched(image) for image in x]) if problem.schema.stretched else x


def load_run(
    path: str | os.PathLike[str], *, seed: int | None = None, allow_import: bool = False
) -> Trained:
    """The final state of a run folder of `cljax.train`. It needs none of the run's data.

    Args:
        seed: Which of the run's seeds; the first by default.
        allow_import: Import the user's own code that the run names, such as a `--model`. That
            runs it, so allow it only for a folder that you trust.
    """
    path = Path(path).expanduser().resolve()
    found = folder.read_results(path)
    references = [found["method"], *(found["config"].get(name, "") for name in CODE)]
    if (code := list(filter(plugins.is_reference, references))) and not allow_import:
        raise InputError(f"{path} needs {', '.join(code)}: if you trust it, pass allow_import=True")
    seed = found["seeds"][0] if seed is None else seed
    if seed not in found["seeds"]:
        raise InputError(f"{path} has the seeds {found['seeds']}, not {seed}")
    own = found.get("sources", [])
    table = settings_of(found["method"], bool(own))
    values = {name: found["config"].get(name, setting.default) for name, setting in table.items()}
    request = {name: found[name] for name in ("method", "benchmark", "seeds")}
    config = Config(
        **request, budget=found["config"]["budget"], settings=values, sweep={}, sources=own
    )
    if "problem" in found:
        problem = Problem.from_results(config, found)
    else:  # Results without it come from a named benchmark, whose data can tell.
        problem = Problem.of(
            config, build_data.stream_of(config, build_data.datasets_of(config, None), 0)
        )
    learner = build_learner.recipe_of(config, problem, -1)(_FINAL)
    template = jax.eval_shape(learner.init, jax.random.key(0), _example(config, problem))
    stored = checkpoints.final(path / "checkpoints" / f"seed-{seed}", len(found["stage_domains"]))
    state = jax.device_put(frozen.restored(checkpoints.filled(frozen.stripped(template), stored)))
    return Trained(
        learner=learner,
        state=state,
        class_names=problem.class_names,
        _config=config,
        _problem=problem,
    )


def _example(config: Config, problem: Problem) -> Batch | Episode:
    values = config.settings

    def batch(*lead: int) -> Batch:
        y = (
            np.zeros((*lead, problem.outputs), "f4")
            if problem.schema.regression
            else np.zeros(lead, "i4")
        )
        return Batch(
            x=np.zeros((*lead, *problem.schema.shape), problem.schema.dtype),
            y=y,
            mask=np.ones(lead, bool),
        )

    if config.family == "stream":
        return batch(values["batch_size"])
    ways = 1 if problem.schema.regression else values["ways"]
    support, query = (batch(values["meta_batch"], ways * values[n]) for n in ("shots", "queries"))
    return Episode(support=support, query=query)


@functools.partial(jax.jit, static_argnums=0)
def _predict(learner: Learner, state: State, x: Any, support: Batch | None) -> Prediction:
    return learner.predict(jax.random.key(0), state, x, support=support)


def _answer(outputs: np.ndarray, weights: np.ndarray, class_names: tuple[str, ...]) -> Answer:
    def mixed(values: np.ndarray) -> np.ndarray:
        return np.tensordot(weights, values, 1)

    if not class_names:
        spread = mixed(np.square(outputs - mixed(outputs))).mean(1)
        return Answer(
            values=mixed(outputs),
            probabilities=None,
            entropy=None,
            disagreement=spread,
            weights=weights,
        )
    each = scipy.special.softmax(outputs[..., : len(class_names)], axis=2)
    probabilities = mixed(each)
    entropy = scipy.special.entr(probabilities).sum(1)
    return Answer(
        values=np.array(class_names)[probabilities.argmax(1)],
        probabilities=probabilities,
        entropy=entropy,
        disagreement=np.maximum(entropy - mixed(scipy.special.entr(each).sum(2)), 0),
        weights=weights,
    )
