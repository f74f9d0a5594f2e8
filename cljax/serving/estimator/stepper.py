"""A learner that is fed rows as they come, by programs whose shapes do not depend on how many."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from cljax import frozen
from cljax.checks import InputError
from cljax.data import Schema
from cljax.engine.api import NonFiniteLoss
from cljax.experiment import build_learner
from cljax.experiment.config import Config
from cljax.experiment.problem import Problem
from cljax.methods.closed_form.analytic import compact, is_closed_form
from cljax.serving import answering
from cljax.types import Batch, Learner, State, Tree, no_hook

_SMALL_BATCH = 32
"""A closed-form learner's batches are large, so a few rows get a second program of this size."""


@dataclass(kw_only=True)
class Stepper:
    """A learner and its state. Its methods change it in place.

    Attributes:
        classes: How many classes it has been told of.
        outputs: How many the state has room for.
        calls: How many keys have been used.
    """

    config: Config
    shape: tuple[int, ...]
    dtype: str
    classes: int = 0
    outputs: int = 0
    calls: int = 0
    state: Any = None

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return kept | {"state": jax.tree.map(np.array, self.state)}

    @property
    def problem(self) -> Problem:
        schema = Schema(shape=self.shape, dtype=self.dtype)
        return Problem(
            schema=schema,
            outputs=self.outputs,
            class_names=(),
            input_scaling=None,
            target_scaling=None,
        )

    @functools.cached_property
    def learner(self) -> Learner:
        recipe: Any = build_learner.recipe_of(self.config, self.problem, -1)
        floats, structure = jax.tree.flatten(recipe)
        return _learner_of(structure, tuple(floats))

    def make_room(self, classes: int) -> None:
        """Outputs come in powers of two, and then in sixteens, so that few classes compile a step.

        Gradient descent teaches a spare output that it is never right, so a new class gets it anew.
        """
        old, known, self.classes = self.state, self.classes, classes
        if classes > known > 0 and known < self.outputs and self.config.needs.optimizer:
            exact = build_learner.state_template(self.config, replace(self.problem, outputs=known))
            kept = frozen.stripped(old)
            old = jax.tree.map(lambda a, s: np.asarray(a)[*map(slice, s.shape)], kept, exact)
            old = frozen.restored(old)
        elif classes <= self.outputs:
            return
        self.outputs = min(2 ** max(classes - 1, 1).bit_length(), -(-classes // 16) * 16)
        self._forget("learner")
        batch = self._batch(np.zeros((1, *self.shape), self.dtype), np.zeros(1, np.int32))
        fresh = self._call(self.learner.init, batch)
        self._set(fresh if old is None else _grown(self.learner, old, fresh))

    def learn(self, x: np.ndarray, y: np.ndarray, epochs: int) -> None:
        """One stage: the hooks, unless the run is task-free, around some shuffled passes."""
        learner, shuffles = self.learner, self.config.needs.optimizer and len(y) > 1
        rng = np.random.default_rng([self.config.seeds[0], self.calls]) if shuffles else None
        steps = -(-len(y) // self.config.settings["batch_size"])
        hooks = self.config.needs.optimizer and not self.config.settings["task_free"]

        def one_pass(first: bool = True) -> Any:
            rows = rng.permutation(len(y)) if rng else np.arange(len(y))
            parts = np.array_split(rows, steps) if steps > 1 else [rows]
            return (self._batch(x[part], y[part], first) for part in parts)

        def hook(function: Any) -> None:
            if hooks and function is not no_hook:
                batches, wanted = (
                    one_pass(),
                    -(-learner.hook_size // self.config.settings["batch_size"]),
                )
                sample = [batch for batch, _ in zip(batches, range(wanted), strict=False)]
                sample = jax.tree.map(lambda *leaves: np.stack(leaves), *sample)
                self._set(self._call(function, self.state, sample)[0])

        hook(learner.begin_stage)
        for epoch in range(epochs):
            for batch in one_pass(epoch == 0):
                state, loss = _stepped(learner, self._numbers(), self.state, batch)
                self._set(state)
            if not np.isfinite(np.asarray(loss)):
                raise NonFiniteLoss("the loss is not finite: fit again, with a lower learning_rate")
        if hooks and (fold := learner.review):
            total = self._call(fold.start, self.state)
            for batch in one_pass():
                total = self._call(fold.add, self.state, total, batch)
            self._set(self._call(fold.finish, self.state, total)[0])
        hook(learner.end_stage)

    def subtract(self, x: np.ndarray, y: np.ndarray) -> None:
        if self.learner.subtract is None:
            raise InputError(f"{self.config.method} cannot subtract examples, as ranpac can")
        self._set(self.learner.subtract(self.state, Batch(x=x, y=y, mask=np.ones(len(y), bool))))

    def answers(self, x: np.ndarray, classes: int) -> dict[str, np.ndarray]:
        known = np.arange(self.outputs) < classes
        return answering.in_batches(
            lambda rows: answering.compiled_answers(self.learner, self.served, rows, None, known), x
        )

    @property
    def needs_solving(self) -> bool:
        return self.learner.solve is not None and "served" not in vars(self)

    @functools.cached_property
    def served(self) -> State:
        """The state that predicts. It is solved when first asked for, which erases any queue."""
        if not self.learner.solve:
            return self.state
        self.state = _solved(self.learner, self.state)
        return compact(self.state) if is_closed_form(self.state) else self.state

    def _batch(self, x: np.ndarray, y: np.ndarray, first: bool = True) -> Batch:
        """Padded with copies of its rows, which the mask leaves out."""
        size = self.config.settings["batch_size"]
        if not self.config.needs.optimizer and len(y) <= _SMALL_BATCH:
            size = _SMALL_BATCH
        rows, mask = np.arange(size) % len(y), np.arange(size) < len(y)
        batch = Batch(x=x[rows], y=y[rows], mask=mask)
        return replace(batch, fresh=mask & first) if self.learner.asks_fresh else batch

    def _numbers(self) -> np.ndarray:
        self.calls += 1
        return np.array([self.config.seeds[0], self.calls % 2**32], np.uint32)

    def _call(self, function: Any, *arguments: Tree) -> Tree:
        return _called(function, self._numbers(), *arguments)

    def _set(self, state: State) -> None:
        self.state = state
        self._forget("served")

    def _forget(self, name: str) -> None:
        vars(self).pop(name, None)


@functools.lru_cache(maxsize=32)
def _learner_of(structure: Any, floats: tuple[Any, ...]) -> Learner:
    """Classifiers with equal settings, as in cross-validation, then share their programs."""
    return jax.tree.unflatten(structure, floats)(build_learner.UNSCHEDULED)


def _key(numbers: Any) -> Any:
    return jax.random.fold_in(jax.random.key(numbers[0]), numbers[1])


@functools.partial(jax.jit, static_argnums=0)
def _called(function: Any, numbers: Any, *arguments: Tree) -> Tree:
    return function(_key(numbers), *arguments)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _stepped(learner: Learner, numbers: Any, state: State, batch: Batch) -> tuple[State, Any]:
    state, info = learner.step(_key(numbers), state, batch)
    return state, info["loss"]


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _solved(learner: Learner, state: State) -> State:
    return learner.solve(jax.random.key(0), state)  # type: ignore[misc]


@functools.partial(jax.jit, static_argnums=0)
def _grown(learner: Learner, old: State, fresh: State) -> State:
    return learner.grow(old, fresh)
