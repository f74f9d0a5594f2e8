"""`Trained`: the one model that learns, subtracts, adapts, predicts and is saved."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from cljax import data
from cljax.checks import InputError, warn
from cljax.data import Dataset, Schema, arrays
from cljax.data.schema import pruning, unlabelled
from cljax.data.schema.form import Encode
from cljax.data.schema.units import SETTLED, Units
from cljax.data.schema.unlabelled import Inputs
from cljax.engine import api
from cljax.engine.piecemeal import Piecemeal
from cljax.io import stored_models
from cljax.methods.closed_form import abstaining, packing
from cljax.methods.closed_form.analytic import compact, is_closed_form
from cljax.model import answering, building, corrections, encoding, growth, staging, storage
from cljax.model.answering import Answer, Answerer
from cljax.model.examples import Examples, taken_in
from cljax.model.kept_tests import KeptTests
from cljax.model.ledger import RETIRED, merged_copies
from cljax.model.settings import flag
from cljax.model.spec import Spec
from cljax.model.storage import Snapshot
from cljax.types import Array, Batch, Info, Learner, State

_MOST_FOR_A_THRESHOLD = 2000


@dataclass(frozen=True, kw_only=True, eq=False)
class Trained(Snapshot):
    """A `Spec`, a `Schema` and a learner's state. `cljax.load_run` makes one.

    It never changes: every update gives a new one. So a call that fails changes nothing, and any
    number of threads may share it.

    Attributes:
        schema: How it reads its inputs, and what its classes are.
        state: What its `learner` knows.
        result: That of the last `train`, if there was one.
        tested: Gives the tests that its runs kept, and this model as it is without having
            learnt them. A saved file has none.
    """

    result: api.Result | None = field(default=None, repr=False)
    tested: Callable[[], tuple["Trained", KeptTests]] | None = field(default=None, repr=False)

    @classmethod
    def first(
        cls,
        spec: Spec,
        x: Any,
        y: Any,
        *,
        seed: int = 0,
        encoder: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        whole: bool = False,
    ) -> "Trained":
        """A model that has learnt its first examples, as `learn` takes them.

        Args:
            encoder: An `Encoder`, in place of the one that `spec` names.
            whole: Whether these are all the examples. It then takes enough passes for 300 steps.
        """
        encode = encoding.as_encode(spec, encoder) if encoder else encoding.encode_of(spec)
        empty = Schema(options=Schema().options.changed(**spec.reading()))
        schema, rows = taken_in(spec, empty, x, y, classes, sample_weight, encode)
        if not (schema.class_names or schema.regression):
            raise InputError("no example has a label: give some, or name them in classes")
        spec = spec.fitted_to(schema.shape, len(rows), epochs=0 if whole else 1)
        return cls._started(spec, schema, rows, seed, encoder, whole=whole)

    @property
    def class_names(self) -> tuple[str, ...]:
        """What its outputs mean: the data's classes, or the support set's."""
        return self.schema.class_names if self.spec.family == "stream" else self.support_names

    @property
    def learner(self) -> Learner:
        """Its method as pure functions. They take inputs as `schema.inputs` gives them."""
        return self._driver.learner

    def predict(self, x: Any) -> Answer:
        """Reads inputs as the training data were read, and answers for each.

        Args:
            x: Paths of images, folders or tables; a DataFrame; an array; a list of records, of
                texts, or of images of any sizes; or one example alone.
        """
        return self.answer(self._inputs(x))

    def answer(self, inputs: np.ndarray) -> Answer:
        """`predict`, for inputs that its schema has already read."""
        found = self._fields(inputs, whole=True)
        return answering.answer_of(found, self.class_names, self.schema.several)

    def probabilities(self, x: Any) -> np.ndarray:
        """Those of `predict`, without the work of the rest."""
        if self.schema.regression:
            raise InputError("a regression has no probabilities: use predict")
        found = self._fields(self._inputs(x), whole=False)
        return np.asarray(found["probabilities"])[:, : len(self.class_names)]

    def predict_batches(self, x: Any) -> Iterator[tuple[Inputs, Answer | None]]:
        """Like `predict`, in memory that does not grow, and passing over what cannot be read.

        Yields:
            Each batch's names and errors, and its answer if it has any readable input.
        """
        batches = self.schema.batches(x, encode=self._encode)
        if self.transductive:  # All queries must be seen together.
            batches = iter([unlabelled.joined(batches)])
        for batch in batches:
            yield batch, self.answer(batch.x) if batch.names else None

    def predictor(self) -> Callable[[Array], Info]:
        """A pure function from a model's inputs to the fields of an `Answer`, for jit or export."""
        known = np.ones(len(self.class_names), bool) if self.class_names else None
        answerer = replace(self._answerer, known=known)
        if self.in_numpy:
            answerer = replace(answerer, state=jax.device_put(packing.to_device(answerer.state)))
        return answerer.__call__

    def novelty_threshold(self, share: float = 0.95) -> float | None:
        """The novelty that `share` of new inputs of the known classes stay below, if it is known.

        A closed-form learner finds it from its sums, and any other from its kept tests.
        """
        if sums := self._sums:
            threshold = abstaining.novelty_threshold(sums, share)
            return threshold if np.isfinite(threshold) else None
        if not (self.tested and self.schema.class_names and self.spec.family == "stream"):
            return None
        untested, tests = self.tested()
        if not len(tests):
            return None
        step = -(-len(tests) // _MOST_FOR_A_THRESHOLD)
        x = np.concatenate([domain.dataset.x[::step] for domain in tests.domains])
        return float(np.quantile(np.asarray(untested.answer(self.schema.filled(x)).novelty), share))

    def probability_cut(self, coverage: float = 0.95) -> float:
        """The probability that the true class reaches for `coverage` of new inputs."""
        if not self._sums:
            raise InputError(
                f"{self.spec.method} cannot tell how often it is right without test examples: for "
                "prediction sets, use a closed-form method such as ranpac"
            )
        return abstaining.probability_cut(self._sums, coverage)

    def learn(self, x: Any, y: Any, *, classes: Any = None, sample_weight: Any = None) -> "Trained":
        """The model after one stage on some examples, with nothing held out and nothing tested.

        They may bring new classes, categories and columns, and may lack any column.

        Args:
            x: Inputs as `predict` takes them.
            y: Labels of any type; lists of them, or an indicator matrix; or a regression's targets.
            classes: Labels to have an output for already.
            sample_weight: How many examples each counts as. A gradient method needs whole numbers.
        """
        if self.spec.family != "stream":
            raise InputError(f"{self.spec.method} learns from episodes: use train, or adapt")
        given = x, y, classes, sample_weight
        schema, rows = taken_in(self.spec, self.schema, *given, self._encode)
        spec = self.spec.fitted_to(schema.shape, len(rows), epochs=1)
        if self.early is None and spec is self.spec and schema is self.schema:
            return self._latest._learnt(rows)
        if self.early is None:
            return self._latest.grown(spec, schema, spare_classes=True)._learnt(rows)
        early = self.early.widened(schema) + rows
        return replace(self, spec=spec, schema=schema, early=early)._anew()

    def train(self, source: Any, *, seed: int | None = None, **settings: Any) -> "Trained":
        """Goes on with new data, and tests, as `python -m cljax.train --from` does.

        The `result` tests the new data first, and then every earlier domain that was kept.

        Args:
            source: Anything that `cljax.data.read` takes.
            seed: The model's own by default.
            settings: Changes to the model's, such as `epochs=3` or `learning_rate=0.01`.
        """
        model, tests = self.untested(warn)
        spec, seed = self.spec.continued(settings), self.seed if seed is None else seed
        datasets = model.read(spec, [source])
        model = model.going_on(staging.fitted(spec, datasets, is_first=False), datasets)
        tests, domains = tests.beside(datasets), staging.cut(model.spec, datasets, seed, seed)
        stream = staging.stream_of(model.spec, domains, seed, tests.domains, tests.learnt)
        earlier = len(tests.domains)
        shown = replace(stream, tests=stream.tests[earlier:] + stream.tests[:earlier])
        run = building.run_of(model.spec, shown, seed, before=(model.stages, model.steps))
        result = api.finish(run, model.start_of(run))
        model = replace(
            model,
            state=packing.to_host(result.state) if model.in_numpy else result.state,
            spec=model.spec.with_stages(model.stages + len(stream.stages)),
            ledger=model.ledger.with_stream(model.spec, stream),
            seed=seed,
            solved=True,
            stages=model.stages + len(stream.stages),
            steps=model.steps + stream.starts[-1],
        )
        return replace(model.with_tests(KeptTests.of_stream(stream)), result=result)

    def subtract(self, x: Any, y: Any) -> "Trained":
        """A closed-form model as if it had never learnt some examples, with the labels they had.

        A class, a category or a column that only they had goes with them.
        """
        inputs, keys = self.schema.keyed_inputs(x, encoding.forgetting(self._encode))
        rows = Examples.of(inputs, self.schema.numbers_of(y, unknown=RETIRED), keys)
        model = corrections.subtracted(self._latest, rows, np.arange(len(rows)))
        return corrections.pruned(model, rows)._edited()

    def rename_class(self, old: Any, new: Any) -> "Trained":
        """The same model, with another label for one class."""
        if self.spec.family != "stream" or self.schema.regression:
            raise InputError("this model has no classes of its own")
        schema = pruning.renamed(self.schema, self.schema.number_of(old), new)
        return replace(self, schema=schema, tested=None, result=None)

    def merge_classes(self, labels: Sequence[Any], *, into: Any) -> "Trained":
        """A closed-form model as if the examples of some classes had all had the label `into`."""
        if isinstance(labels, str):
            raise InputError(f"give a list of the labels to merge, not the one string {labels!r}")
        numbers = [self.schema.number_of(label) for label in labels]
        if not numbers:
            raise InputError("give at least one label to merge")
        first = self.schema.number_of(into, unknown=numbers[0])
        model = corrections.merged(self, list(dict.fromkeys([first, *numbers])))
        return model.rename_class(self.schema.class_labels[first], into)._edited()

    def drop_class(self, label: Any) -> "Trained":
        """A closed-form model that no longer predicts a class. `subtract` erases its examples."""
        number = self.schema.number_of(label)
        return corrections.dropped(replace(self, early=None), number)._edited()

    def adapt(
        self, x: Any, y: npt.ArrayLike | None = None, *, transductive: bool = False
    ) -> "Trained":
        """An episodic model that predicts from this support set.

        Args:
            x: Inputs as `predict` takes them; or, with no `y`, a labelled folder or file.
            y: Labels, which may be any values.
            transductive: Let each call's queries inform one another, as in the run's own tests.
        """
        if self.spec.family != "episodic":
            raise InputError(f"{self.spec.method} does not adapt to a support set: use train")
        inputs, y = self._labelled(x) if y is None else (self._inputs(x), y)
        y, names = np.asarray(y), self.support_names
        if y.shape[:1] != inputs.shape[:1]:
            raise InputError(f"the support set has {len(inputs)} inputs, but labels {y.shape}")
        if self.schema.regression:
            y = arrays.inputs_from("the support set's targets", y.astype(float), images=False)
        else:
            y, names = arrays.labels_from("the support set", y)
        needed, outputs = len(names) or y.shape[1], building.outputs_of(self.spec, self.schema)
        fits = needed <= outputs if names else needed == outputs
        if not (fits or building.takes_any_ways(self.spec)):
            raise InputError(f"the support set needs {needed} outputs, and the model has {outputs}")
        schema = self.schema.with_units(inputs)
        support = Batch(x=inputs, y=y, mask=np.ones(len(y), bool))
        adapted = {"support": support, "support_names": names, "transductive": transductive}
        return replace(self, schema=schema, **adapted)  # type: ignore[arg-type]

    def save(self, path: str | os.PathLike[str], *, beside: dict[str, Any] | None = None) -> None:
        """Writes one file, with no pickle and no test example. `cljax.load_run` opens it.

        Of an encoder, it holds the name and the hash.

        Args:
            beside: Further plain values for the file's header.
        """
        header, stored = storage.taken_apart(self._solved)
        stored_models.write_file(Path(path).expanduser(), header | (beside or {}), stored)

    def with_spec(self, spec: Spec) -> "Trained":
        """The same state under other settings, such as a new rate, unless it would not fit them."""
        self.spec.check_continues_as(spec)
        own = Spec(method=spec.method, settings=spec.settings, fitted=spec.fitted, **self.spec.room)
        changed = [name for name, old in self.spec.settings.items() if spec.settings[name] != old]
        if changed and self._shapes(own) != self._shapes(self.spec):
            cause = next(
                name
                for name in changed
                if self._shapes(own.with_settings({name: self.spec.settings[name]}))
                != self._shapes(own)
            )
            raise InputError(f"another {flag(cause)} would change the shape of the model's state")
        return replace(self, spec=own, solved=self.solved and not changed)

    def untested(self, warn: Callable[[str], object]) -> tuple["Trained", KeptTests]:
        """The model that a run goes on from, and the tests that it has never learnt."""
        model, tests = self.tested() if self.tested else (self, KeptTests())
        if not len(tests):
            warn("no test examples were kept with the model, so forgetting will not show")
        return replace(model, early=None, tested=None, result=None), tests

    def read(
        self,
        spec: Spec,
        sources: Sequence[Any],
        data_dir: str | None = None,
        *,
        erasing: bool = False,
        **options: Any,
    ) -> list[Dataset]:
        """Later sources, by a schema that extends this one. `data.read` describes the options."""
        encode = self._encode
        if erasing:
            encode = encoding.forgetting(encode)
        elif encode and not self.encoder and spec.general("keep_tests"):
            encode = encoding.encode_of(spec, self.schema.encoder, cache=True)
        options = spec.later_reading() | {"examples": spec.settings.get("examples", 0)} | options
        return data.read(sources, data_dir, schema=self.schema, encode=encode, **options)[1]

    def going_on(self, spec: Spec, datasets: Sequence[Dataset]) -> "Trained":
        """The model that is ready to train under `spec` on data sets that it has `read`."""
        model = replace(self.with_spec(spec), support=None, support_names=())
        return model.grown(model.spec, staging.schema_of(datasets[0]), spare_classes=False)

    def grown(self, spec: Spec, schema: Schema, *, spare_classes: bool) -> "Trained":
        """The model with room for all of a schema that extends its own."""
        spec, state = growth.grown(
            spec, self.schema, schema, self.state, self.seed, spare_classes=spare_classes
        )
        return replace(self, spec=spec, schema=schema, state=state)

    def with_tests(self, tests: KeptTests) -> "Trained":
        """The model to serve. One that keeps sums also learns the examples that were withheld."""
        served = self
        if self.spec.sums and tests.withheld:
            rows = functools.reduce(Examples.__add__, map(Examples.of_dataset, tests.withheld))
            served = replace(self, schema=self.schema.with_units(rows.x))._learnt(rows)
        return replace(served, stages=self.stages, steps=self.steps, tested=lambda: (self, tests))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a saved file would, and an encoder that was given as an object."""
        solved = self._solved
        kept = {each.name: getattr(solved, each.name) for each in dataclasses.fields(Snapshot)}
        if self.in_numpy:
            return kept | {"state": storage.state_arrays(solved)}
        return kept | {"state": jax.tree.map(np.array, solved.state)}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        vars(self).update(kept)
        if self.in_numpy:
            vars(self)["state"] = storage.state_of(self.spec, self.schema, kept["state"])

    @classmethod
    def _started(
        cls, spec: Spec, schema: Schema, rows: Examples, seed: int, encoder: Any, *, whole: bool
    ) -> "Trained":
        """A fresh model that has learnt `rows`. It holds them, if they are too few to set units.

        Args:
            whole: Whether these are all the examples.
        """
        spec, distinct = growth.with_room(replace(spec, spare_inputs=0), schema), rows
        if whole and not spec.ordered:
            distinct = merged_copies(schema, rows)
            if len(distinct) < len(rows):
                schema = replace(schema, units=Units()).with_units(distinct.x)
            distinct = distinct if building.in_numpy(spec, schema) else distinct.repeated()
        state = growth.initial(spec, schema, seed)
        model = cls(spec=spec, schema=schema, state=state, seed=seed, encoder=encoder)
        has_units = schema.options.standardize and not schema.running and schema.quantities.any()
        is_early = has_units and len(schema.shape) == 1 and len(rows) < SETTLED and not whole
        return replace(model._learnt(rows, distinct), early=rows if is_early else None)

    def _anew(self) -> "Trained":
        """A fresh model of the early rows, in units that suit them all."""
        assert self.early is not None
        schema = self.schema.refitted(self.early.x)
        model = self._started(self.spec, schema, self.early, self.seed, self.encoder, whole=False)
        return replace(model, ledger=replace(model.ledger, complete=self.ledger.complete))

    def _edited(self) -> "Trained":
        model = replace(self, tested=None, result=None)
        return model if self.early is None else model._anew()

    def _learnt(self, rows: Examples, distinct: Examples | None = None) -> "Trained":
        """The model after one stage on `rows`, which are given to its learner as `distinct`."""
        spec, state = growth.with_next_stage(
            self.spec, self.schema, self.state, self.seed, self.stages
        )
        if spec is not self.spec:
            return replace(self, spec=spec, state=state)._learnt(rows, distinct)
        driver, epochs = self._driver, self.spec.general("epochs")
        shuffle = self.spec.needs.optimizer and (epochs > 1 or not self.spec.ordered)
        batch, position = (distinct or rows).batch(self.schema), (self.stages, self.steps)
        if self.spec.spare_inputs:
            batch = replace(batch, x=self._padded(batch.x))
        state = driver.learn(self.state, batch, position, epochs=epochs, shuffle=shuffle)
        is_listed = driver.learner.subtract is not None
        return self._with_state(
            state,
            ledger=self.ledger.with_examples(self.schema, rows) if is_listed else self.ledger,
            solved=driver.learner.solve is None,
            stages=self.stages + 1,
            steps=self.steps + epochs * driver.steps_for(len(rows)),
            tested=None,
            result=None,
        )

    @property
    def _latest(self) -> "Trained":
        """A closed-form learner updates its solution once it has one, and does not solve afresh."""
        return vars(self).get("_solved", self) if self.in_numpy else self

    @functools.cached_property
    def _sums(self) -> State | None:
        """The state of the closed-form learner that it is or wraps, ready to predict."""
        if not is_closed_form(self.state):
            return None
        state = self._answerer.state
        while isinstance(state.extras, dict):
            state = replace(state, extras=state.extras["own"])
        return state

    @functools.cached_property
    def _solved(self) -> "Trained":
        """It is solved when first needed, since many updates may come before a prediction."""
        state = self.state if self.solved else self._driver.solve(self.state, self.stages)
        return self._with_state(state, solved=True)  # Never itself, which would be a cycle.

    def _with_state(self, state: State, **changes: Any) -> "Trained":
        """What was built of its spec and schema is handed on, which halves a row's time."""
        model = replace(self, state=state, **changes)
        vars(model).update({n: vars(self)[n] for n in ("_driver", "_encode") if n in vars(self)})
        return model

    @functools.cached_property
    def _driver(self) -> Piecemeal:
        return building.piecemeal(self.spec, self.schema, self.seed)

    @functools.cached_property
    def _encode(self) -> Encode | None:
        if self.encoder:
            return encoding.as_encode(self.spec, self.encoder)
        return encoding.encode_of(self.spec, self.schema.encoder)

    @functools.cached_property
    def _answerer(self) -> Answerer:
        spec, recipe, apart = self.spec, self._driver.recipe, False
        if spec.family == "episodic":
            if self.support is None:
                raise InputError(
                    "an episodic model predicts from a support set: call adapt(x, y) first, or "
                    "give --support"
                )
            more: dict[str, Any] = {}
            if building.takes_any_ways(spec):
                more["ways"] = len(self.class_names)
            if not self.transductive:
                alone = {"transductive": False, "refinements": 0}
                spec = spec.with_settings({n: alone[n] for n in alone if n in spec.settings})
                apart = not {"transductive", "running_statistics"} & spec.settings.keys()
            recipe = building.recipe_of(spec, self.schema, -1, **more)
        state = self.state if self.solved else self._solved.state
        is_closed = self.learner.solve is not None and is_closed_form(state)
        known = np.arange(len(self.class_names) + spec.spare_outputs) < len(self.class_names)
        return Answerer(
            recipe=recipe,
            state=compact(state) if is_closed else state,
            support=self.support and replace(self.support, x=self._padded(self.support.x)),
            known=known if self.class_names else None,
            several=self.schema.several,
            apart=apart,
        )

    def _inputs(self, x: Any) -> np.ndarray:
        found = unlabelled.joined(self.schema.batches(x, encode=self._encode))
        for note in found.notes:
            warn(note)
        return found.whole()

    def _fields(self, inputs: np.ndarray, *, whole: bool) -> dict[str, Any]:
        inputs = self._padded(inputs)
        if self.in_numpy:
            return self._answerer(inputs, in_numpy=True, whole=whole)  # type: ignore[arg-type]
        answer = functools.partial(answering.compiled, self._answerer, whole=whole)
        return answer(inputs) if self.transductive else answering.in_batches(answer, inputs)

    def _padded(self, x: np.ndarray) -> np.ndarray:
        """Inputs as wide as the state's room, so that a new feature compiles nothing."""
        spare = self.spec.spare_inputs
        return np.pad(x, [(0, 0), (0, spare)]) if spare else x

    def _shapes(self, spec: Spec) -> Any:
        return jax.tree.flatten(building.state_template(spec, self.schema))

    def _labelled(self, source: Any) -> tuple[np.ndarray, np.ndarray]:
        classless = replace(self, schema=replace(self.schema, class_names=(), labels=()))
        spec = self.spec.with_settings({"keep_tests": False})
        sets = classless.read(spec, [source], test_share=0, examples=0, resuming=classless.schema)
        labels = [np.array(d.class_names)[d.y] if d.targets is None else d.targets for d in sets]
        return np.concatenate([each.x for each in sets]), np.concatenate(labels)
