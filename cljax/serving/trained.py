"""A finished run, to predict with, adapt, or train further."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from cljax import frozen, plugins
from cljax.checks import InputError
from cljax.data import Domain, Schema, arrays
from cljax.data.unlabelled import Inputs
from cljax.engine import api
from cljax.experiment import build_data, build_learner, continuation, reopening
from cljax.experiment.build_encoder import encode_of
from cljax.experiment.config import Config, resolve
from cljax.experiment.problem import Problem
from cljax.experiment.store import kept_tests
from cljax.experiment.stored_settings import request_after
from cljax.methods.closed_form.analytic import compact, is_closed_form
from cljax.methods.registry import method_named
from cljax.serving import answering
from cljax.serving.answering import Answer
from cljax.types import Array, Batch, Info, Learner, State

_MOST_FOR_A_THRESHOLD = 2000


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
    _tests: Callable[[Callable[[str], None]], Sequence[Domain]] = field(repr=False)
    _support: Batch | None = field(default=None, repr=False)
    _transductive: bool = field(default=False, repr=False)

    @property
    def schema(self) -> Schema:
        """How it reads its inputs."""
        return self._problem.schema

    def predict(self, x: Any) -> Answer:
        """Reads inputs as the training data were read, and answers for each.

        Args:
            x: Paths of images, folders or tables; a DataFrame; an array; a list of texts, or of
                images of any sizes; or one example alone.
        """
        return self._answer(self.schema.inputs(x, encode=self._encode))

    def predict_batches(self, x: Any) -> Iterator[tuple[Inputs, Answer | None]]:
        """Like `predict`, in memory that does not grow, and passing over what cannot be read.

        Yields:
            Each batch's names and errors, and its answer if it has any readable input.
        """
        batches = self.schema.batches(x, encode=self._encode)
        if self._transductive:  # All queries must be seen together.
            every = list(batches)
            names, errors = (sum((getattr(b, n) for b in every), ()) for n in ("names", "errors"))
            joined = np.concatenate([batch.x for batch in every])
            batches = iter([Inputs(names=names, x=joined, errors=errors)])
        for batch in batches:
            yield batch, self._answer(batch.x) if batch.names else None

    def novelty_threshold(self, share: float = 0.95) -> float | None:
        """The novelty that `share` of the kept test examples stay below, or None with none kept."""
        applies = self._config.sources and self._problem.class_names
        if not (tests := self._tests(lambda _: None) if applies else ()):
            return None
        step = -(-sum(len(domain.dataset.x) for domain in tests) // _MOST_FOR_A_THRESHOLD)
        x = np.concatenate([domain.dataset.x[::step] for domain in tests])
        return float(np.quantile(np.asarray(self._answer(x).novelty), share))

    def adapt(
        self, x: Any, y: npt.ArrayLike | None = None, *, transductive: bool = False
    ) -> "Trained":
        """An episodic run that predicts from this support set.

        Args:
            x: Inputs as `predict` takes them; or, with no `y`, a labelled folder or file.
            y: Labels, which may be any values.
            transductive: Let each call's queries inform one another, as in the run's own tests.
        """
        if self._config.family != "episodic":
            raise InputError(f"{self._config.method} does not adapt to a support set: use train")
        inputs, y = (
            self._labelled(x) if y is None else (self.schema.inputs(x, encode=self._encode), y)
        )
        y, names = np.asarray(y), self.class_names
        if y.shape[:1] != inputs.shape[:1]:
            raise InputError(f"the support set has {len(inputs)} inputs, but labels {y.shape}")
        if self.schema.regression:
            y = arrays.inputs_from("the support set's targets", y.astype(float), images=False)
        else:
            y, names = arrays.labels_from("the support set", y)
        needed, outputs = len(names) or y.shape[1], self._problem.outputs
        if not self._takes_any_ways and (needed > outputs or (not names and needed < outputs)):
            raise InputError(f"the support set needs {needed} outputs, and the run has {outputs}")
        support = Batch(x=inputs, y=y, mask=np.ones(len(y), bool))
        return replace(self, class_names=names, _support=support, _transductive=transductive)

    def train(self, source: Any, *, seed: int = 0, **settings: Any) -> "Trained":
        """Goes on with new data, which may bring new classes. The run's folder is not changed.

        The `result` tests the new data first, and then every earlier domain that was kept.

        Args:
            source: Anything that `cljax.data.read` takes.
            settings: Changes to the run's, such as `epochs=3` or `learning_rate=0.01`.
        """
        earlier, inherited = self._config, request_after(asdict(self._config))["settings"]
        parent = {"problem": self._problem.to_json()["problem"]}
        request: dict[str, Any] = {"sources": ["data"], "earlier": inherited, "parent": parent}
        config = resolve(earlier.method, budget=earlier.budget, given=settings, **request)
        continuation.check_unchanged(earlier, config)
        datasets = continuation.read_later(config, self.schema, [source])
        config = build_data.fitted(config, datasets)
        states = build_learner.state_template(config, self._problem), frozen.stripped(self.state)
        if jax.tree.map(np.shape, states[0]) != jax.tree.map(np.shape, states[1]):
            raise reopening.reshaped(earlier, config)
        tests = continuation.beside(self._tests(warnings.warn), datasets)
        stream = build_data.stream_of(config, datasets, seed, tests)
        run, problem = build_learner.run_of(config, stream, seed), Problem.of(config, stream)
        stream = replace(stream, tests=stream.tests[len(tests) :] + stream.tests[: len(tests)])
        options: dict[str, Any] = {"task_free": not run.hooks, "score": run.score}
        result = api.run(run.recipes, stream, seed=seed, state=self.state, **options)
        kept = kept_tests.of_stream(stream)
        return replace(
            self,
            learner=build_learner.final_learner(config, problem),
            state=result.state,
            class_names=problem.class_names or self.class_names,
            result=result,
            _config=config,
            _problem=problem,
            _tests=lambda warn: kept,
        )

    def predictor(self) -> Callable[[Array], Info]:
        """A pure function from a model's inputs to the fields of an `Answer`, for jit or export."""
        learner, state, support, known = self._served
        return lambda x: answering.answers(learner, state, x, support, known)

    @functools.cached_property
    def _encode(self) -> Any:
        return encode_of(self._config, self.schema.encoder, cache=False)

    @property
    def _takes_any_ways(self) -> bool:
        return plugins.takes(method_named(self._config.method).load(), "ways")

    @functools.cached_property
    def _served(self) -> tuple[Learner, State, Batch | None, Any]:
        config, learner = self._config, self.learner
        if config.family == "episodic":
            if self._support is None:
                raise InputError(
                    "an episodic run predicts from a support set: call adapt(x, y) first, or give "
                    "--support"
                )
            more = {"ways": len(self.class_names)} if self._takes_any_ways else {}
            if not self._transductive:
                alone = {"transductive": False, "refinements": 0}
                config = config.with_settings({n: alone[n] for n in alone if n in config.settings})
            learner = build_learner.final_learner(config, self._problem, **more)
            if not (self._transductive or "transductive" in config.settings):
                learner = answering.one_by_one(learner)
        state = compact(self.state) if is_closed_form(self.state) else self.state
        known = np.ones(len(self.class_names), bool) if self.class_names else None
        return learner, state, self._support, known

    def _answer(self, inputs: np.ndarray) -> Answer:
        learner, state, support, known = self._served

        def answers(x: np.ndarray) -> Info:
            return answering.compiled_answers(learner, state, x, support, known)

        found = answers(inputs) if self._transductive else answering.in_batches(answers, inputs)
        return answering.answer_of(found, self.class_names)

    def _labelled(self, source: Any) -> tuple[np.ndarray, np.ndarray]:
        schema = replace(self.schema, class_names=())
        sets = continuation.read_later(self._config, schema, [source], cache=False, test_share=0)
        labels = [np.array(d.class_names)[d.y] if d.targets is None else d.targets for d in sets]
        return np.concatenate([each.x for each in sets]), np.concatenate(labels)


def load_run(
    path: str | os.PathLike[str],
    *,
    seed: int | None = None,
    allow_import: bool = False,
    encoder: str | os.PathLike[str] | None = None,
) -> Trained:
    """The final state of a run folder of `cljax.train`. It needs none of the run's data.

    Args:
        seed: Which of the run's seeds; the first by default.
        allow_import: Import the user's own code that the run names, such as a `--model`. That
            runs it, so allow it only for a folder that you trust.
        encoder: Where the run's encoder is now, if its folder has moved.
    """
    run = reopening.reopened(path, allow_import=allow_import, encoder=os.fspath(encoder or ""))
    state = run.state(run.config.seeds[0] if seed is None else seed)
    return Trained(
        learner=build_learner.final_learner(run.config, run.problem),
        state=jax.device_put(frozen.restored(state)),
        class_names=run.problem.class_names,
        _config=run.config,
        _problem=run.problem,
        _tests=functools.partial(run.tests, None),
    )
