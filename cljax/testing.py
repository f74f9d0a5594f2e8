"""The contract that every learner keeps, as checks that a user's own method can go through."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import chex
import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax

from cljax import trees
from cljax.networks import as_model, from_linen
from cljax.plugins import Needs, takes
from cljax.types import (
    Array,
    Batch,
    Episode,
    Info,
    Key,
    Learner,
    Model,
    Prediction,
    Stage,
    State,
    Tree,
    no_hook,
)

__all__ = ["CHECKS", "Contract", "check_method", "toy_batch", "toy_episodes"]

CHECKS = (
    "stable_state",
    "learns",
    "jit_equals_eager",
    "scan_and_vmap",
    "padding",
    "lowers",
    "grows",
)
"""The names of `Contract`'s checks, for a parametrised test."""


def check_method(factory: Callable[..., Learner], **settings: Any) -> None:
    """Runs every check on `factory(model, optimizer, **settings)`, and names the first to fail.

    `Contract` describes the keywords that are not settings, such as `model`.
    """
    contract = Contract(factory, **settings)
    try:
        _ = contract._history
    except Exception as error:
        raise AssertionError(
            f"the method could not take a step, so nothing was checked: {error!r}. If it needs a "
            "network or inputs of its own, give model and examples"
        ) from error
    for name in CHECKS:
        try:
            getattr(contract, name)()
        except Exception as error:
            promise = (getattr(contract, name).__doc__ or "").strip()
            raise AssertionError(f"the check {name} failed. {promise}\n{error}") from error


def toy_batch(seed: int = 0, shape: tuple[int, ...] = (8,)) -> Batch:
    """Points with four coordinates in three classes, with no padding. The labels have `shape`."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, shape)
    x = rng.normal(size=(*shape, 4)) + 2 * np.eye(4)[y]
    return jax.device_put(Batch(x=np.float32(x), y=np.int32(y), mask=np.ones(shape, bool)))


def toy_episodes(seed: int = 0) -> Episode:
    """A meta-batch of two episodes of such points, each with six to learn from and six queries."""
    return Episode(support=toy_batch(seed, (2, 6)), query=toy_batch(seed + 999, (2, 6)))


def _check(check: Callable[["Contract"], None]) -> Callable[["Contract"], None]:
    """Fixes the precision of products. An accelerator rounds them, and otherwise under `vmap`."""

    @functools.wraps(check)
    def exactly(self: "Contract") -> None:
        with jax.default_matmul_precision("highest"):
            check(self)

    return exactly


class Contract:
    """A factory on small data of three classes, and a network with batch norm and dropout.

    Args:
        family: By default, what `cljax.method` marked the factory with, or else "stream".
        needs: Likewise. A factory that needs no optimiser gets the number of classes.
        model: In place of that network: a function from the number of outputs to a Flax module or
            a `Model`; or one of those itself, with three outputs.
        examples: In place of those data: inputs that the model takes, with labels from 0 to 2.
        settings: For the factory. Small sizes make the checks quick.
    """

    def __init__(
        self,
        factory: Callable[..., Learner],
        *,
        family: Literal["stream", "episodic"] | None = None,
        needs: Needs | None = None,
        model: Any = None,
        examples: Batch | None = None,
        **settings: Any,
    ) -> None:
        def network(classes: int) -> Model:
            if model is None:
                return _MODELS[classes]
            is_factory = isinstance(model, type | functools.partial) or inspect.isroutine(model)
            return as_model(model(classes) if is_factory else model, self._batch(0, (2,)).x)

        def for_classes(classes: int) -> Callable[..., Learner]:
            if not (needs or getattr(factory, "needs", Needs())).optimizer:
                return functools.partial(factory, classes, **settings)
            optimizer = optax.sgd(0.05, momentum=0.5)
            return functools.partial(factory, network(classes), optimizer, **settings)

        def counted(*arguments: Any) -> tuple[State, Info]:
            self._traces += 1
            return self._learner.step(*arguments)

        if takes(factory, "stage"):
            settings = {"stage": Stage(index=0, start=0, steps=2, step=0, count=2)} | settings
        self._examples = examples
        self._episodic = (family or getattr(factory, "family", "stream")) == "episodic"
        self._build, self._build_wider = for_classes(3), for_classes(5)
        learner, self._key, self._traces = self._build(), jax.random.key(0), 0
        self._learner, self._step = learner, jax.jit(counted)
        self._begin = no_hook if learner.begin_stage is no_hook else jax.jit(learner.begin_stage)
        self._end = jax.jit(functools.partial(_end_stage, learner))
        self._predict = jax.jit(functools.partial(_predict, learner))

    @_check
    def stable_state(self) -> None:
        """The state keeps its structure, shapes and dtypes, so nothing is traced twice."""
        types = [jax.tree.map(lambda leaf: str(jax.typeof(leaf)), s) for s in self._history[0]]
        for later in types:
            _require(later == types[0], f"{types[0]} became {later}")
        _require(self._traces == 1, f"the step was traced {self._traces} times")
        saved = jax.tree.map(np.asarray, self._history[0][-1])  # As a checkpoint holds it.
        _require(isinstance(saved, State), "the state is not a cljax.State")

    @_check
    def learns(self) -> None:
        """Losses are finite, predictions are distributions, and training makes them better."""
        (states, infos), data = self._history, self._data(0)
        state, asked = states[1], trees.take(data.query, 0) if self._episodic else data
        for seed in range(20):
            state, _ = self._step(jax.random.key(seed), state, data)
        state, _ = self._end(self._key, state, _stacked(*[data] * 6))
        found = [self._predict(self._key, each, data) for each in (states[1], state, states[-1])]
        chex.assert_tree_all_finite((states, infos, found[1:]))
        chex.assert_shape(infos[1]["loss"], ())
        chances = np.array([prediction.probabilities() for prediction in found])
        np.testing.assert_allclose(chances[1:].sum(2), 1, rtol=1e-5)
        right = chances[:2, np.arange(len(asked.y)), asked.y][:, asked.mask]
        before, after = -np.log(np.maximum(right, 1e-9)).mean(1)
        _require(not after >= before, f"20 steps took the cross-entropy from {before} to {after}")

    @_check
    def jit_equals_eager(self) -> None:
        """A step is a pure function of its key, state and data."""
        arguments = self._key, self._history[0][-2], self._data(5)
        eager = self._learner.step(*arguments)
        chex.assert_trees_all_close(eager, self._step(*arguments), rtol=1e-4, atol=1e-5)

    @_check
    def scan_and_vmap(self) -> None:
        """A scan under a vmap over seeds and float settings equals a plain loop."""
        parameters = inspect.signature(self._build).parameters
        floats = {n: p.default for n, p in parameters.items() if isinstance(p.default, float)}
        data, state = [self._data(seed) for seed in range(4)], self._history[0][5]
        keys = jax.random.split(self._key, 4)

        def scanned(keys: Array, values: dict[str, Array]) -> State:
            step, items = self._build(**values).step, (keys, _stacked(*data))
            return jax.lax.scan(lambda state, item: step(item[0], state, item[1]), state, items)[0]

        values = {name: jnp.array([0.9 * value, value]) for name, value in floats.items()}
        found = jax.device_get(jax.jit(jax.vmap(scanned))(_stacked(keys[::-1], keys), values))
        for key, item in zip(keys, data, strict=True):
            state, _ = self._step(key, state, item)
        chex.assert_trees_all_close(trees.take(found, 1), state, rtol=1e-3, atol=1e-5)

    @_check
    def padding(self) -> None:
        """An example that its mask leaves out, or an episode with no query, has no effect."""
        data: Any = self._data(5)
        if self._episodic:
            data = replace(data, query=replace(data.query, mask=data.query.mask.at[1].set(False)))
            other = replace(data, support=replace(data.support, x=data.support.x.at[1].mul(-3)))
        else:
            other = replace(data, x=data.x.at[7].set(50), y=data.y.at[7].set((data.y[7] + 1) % 3))
        steps = (self._step(self._key, self._history[0][6], each) for each in (data, other))
        chex.assert_trees_all_close(*steps, atol=1e-6)

    @_check
    def lowers(self) -> None:
        """A whole stage lowers for TPUs and GPUs, with no call back to Python."""
        learner, data = self._build(), self._data(0)

        def whole_stage(seed: Array) -> Array:
            key, sample = jax.random.key(seed), _stacked(*[data] * 6)
            state, _ = learner.begin_stage(key, learner.init(key, data), sample)
            state, _ = _end_stage(learner, key, learner.step(key, state, data)[0], sample)
            return _predict(learner, key, state, data).outputs

        exported = jax.export.export(jax.jit(whole_stage), platforms=["tpu", "cuda"])(0)
        _require("callback" not in exported.mlir_module(), "the learner calls back to Python")

    @_check
    def grows(self) -> None:
        """A state can grow to more classes, and the old ones then keep their order."""
        wider, data, state = self._build_wider(), self._data(0), self._history[0][-1]
        fresh = jax.eval_shape(wider.init, self._key, data)
        chex.assert_trees_all_equal_shapes_and_dtypes(
            jax.eval_shape(wider.grow, state, fresh), fresh
        )
        if not self._episodic:  # An episodic learner adapts, and new outputs take part in that.
            grown = jax.jit(
                lambda k, s: _predict(wider, k, wider.grow(s, wider.init(k, data)), data)
            )
            found = grown(self._key, state), self._predict(self._key, state, data)
            new, old = (np.argsort(np.array(each.outputs)[..., :3]) for each in found)
            np.testing.assert_array_equal(new, old)

    @functools.cached_property
    def _history(self) -> tuple[list[State], list[Info]]:
        """The states and infos through two stages of two steps."""
        sample = _stacked(*map(self._data, range(6)))
        states, infos = [jax.jit(self._learner.init)(self._key, self._data(0))], []
        for first in (0, 2):
            steps = [(self._step, self._data(seed)) for seed in (first, first + 1)]
            for function, data in ((self._begin, sample), *steps, (self._end, sample)):
                state, info = function(jax.random.key(len(states)), states[-1], data)
                states.append(state)
                infos.append(info)
        return states, infos

    def _data(self, seed: int) -> Any:
        if self._episodic:
            return Episode(support=self._batch(seed, (2, 6)), query=self._batch(seed + 999, (2, 6)))
        return replace(self._batch(seed, (8,)), mask=jnp.arange(8) < 7)

    def _batch(self, seed: int, shape: tuple[int, ...]) -> Batch:
        if self._examples is None:
            return toy_batch(seed, shape)
        rows = np.random.default_rng(seed).integers(0, len(self._examples.y), shape)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], self._examples)


class _Small(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dropout(0.1)(nn.tanh(nn.BatchNorm()(nn.Dense(6, use_bias=False)(x))))
        return nn.Dense(self.outputs, name="head")(x)


_MODELS = {classes: from_linen(_Small(classes), head=("head",)) for classes in (3, 5)}


def _end_stage(learner: Learner, key: Key, state: State, sample: Tree) -> tuple[State, Info]:
    """What follows a stage's last step: its review, its hook, and the solve before a test."""
    if fold := learner.review:
        total, _ = jax.lax.scan(
            lambda total, data: (fold.add(key, state, total, data), None),
            fold.start(key, state),
            sample,
        )
        state, _ = fold.finish(key, state, total)
    state, info = learner.end_stage(key, state, sample)
    return learner.solve(key, state) if learner.solve else state, info


def _predict(learner: Learner, key: Key, state: State, data: Batch | Episode) -> Prediction:
    if isinstance(data, Episode):
        return learner.predict(key, state, data.query.x[0], support=trees.take(data.support, 0))
    return learner.predict(key, state, data.x)


def _stacked(*items: Tree) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *items)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)
