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
from cljax.networks import from_linen
from cljax.types import Array, Batch, Episode, Info, Learner, Prediction, State, Tree

__all__ = ["CHECKS", "Contract", "check_method"]

CHECKS = ("stable_state", "learns", "jit_equals_eager", "scan_and_vmap", "padding", "lowers")
"""The names of `Contract`'s checks, for a parametrised test."""


def check_method(factory: Callable[..., Learner], **settings: Any) -> None:
    """Runs every check on `factory(model, optimizer, **settings)`, and names the first to fail."""
    contract = Contract(factory, **settings)
    for name in CHECKS:
        try:
            getattr(contract, name)()
        except Exception as error:
            promise = (getattr(contract, name).__doc__ or "").strip()
            raise AssertionError(f"the check {name} failed. {promise}\n{error}") from error


class Contract:
    """A factory on small data of three classes, and a network with batch norm and dropout.

    Args:
        family: By default, what `cljax.method` marked the factory with, or else "stream".
        settings: For the factory. Small sizes make the checks quick.
    """

    def __init__(
        self,
        factory: Callable[..., Learner],
        *,
        family: Literal["stream", "episodic"] | None = None,
        **settings: Any,
    ) -> None:
        self._episodic = (family or getattr(factory, "family", "stream")) == "episodic"
        self._build = functools.partial(factory, _SMALL, optax.sgd(0.05, momentum=0.5), **settings)
        self._learner, self._key, self._traces = self._build(), jax.random.key(0), 0

        def counted(*arguments: Any) -> tuple[State, Info]:
            self._traces += 1
            return self._learner.step(*arguments)

        self._step = jax.jit(counted)

    def stable_state(self) -> None:
        """The state keeps its structure, shapes and dtypes, so nothing is traced twice."""
        types = [jax.tree.map(lambda leaf: str(jax.typeof(leaf)), s) for s in self._history[0]]
        for later in types:
            _require(later == types[0], f"{types[0]} became {later}")
        _require(self._traces == 1, f"the step was traced {self._traces} times")
        saved = jax.tree.map(np.asarray, self._history[0][-1])  # As a checkpoint holds it.
        _require(isinstance(saved, State), "the state is not a cljax.State")

    def learns(self) -> None:
        """Steps give a finite loss and move the weights, and predictions are distributions."""
        states, infos = self._history
        prediction = jax.jit(functools.partial(self._predict, self._learner))(states[-1])
        chex.assert_tree_all_finite((states, infos, prediction))
        chex.assert_shape(infos[1]["loss"], ())
        np.testing.assert_allclose(prediction.probabilities().sum(1), 1, rtol=1e-5)
        moved = optax.tree.sub(states[-1].params, states[0].params)
        _require(bool(trees.dot(moved, moved) > 0), "the parameters did not move")

    def jit_equals_eager(self) -> None:
        """A step is a pure function of its key, state and data."""
        arguments = self._key, self._history[0][-2], self._data(5)
        eager = self._learner.step(*arguments)
        chex.assert_trees_all_close(eager, self._step(*arguments), rtol=1e-4, atol=1e-5)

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

    def padding(self) -> None:
        """An example that its mask leaves out, or an episode with no query, has no effect."""
        data: Any = self._data(5)
        if self._episodic:
            data = replace(data, query=replace(data.query, mask=data.query.mask.at[1].set(False)))
            other = replace(data, support=replace(data.support, x=data.support.x.at[1].mul(-3)))
        else:
            other = replace(data, x=data.x.at[7].set(50.0), y=data.y.at[7].set((data.y[7] + 1) % 3))
        steps = (self._step(self._key, self._history[0][6], each) for each in (data, other))
        chex.assert_trees_all_close(*steps, atol=1e-6)

    def lowers(self) -> None:
        """A whole stage lowers for TPUs and GPUs, with no call back to Python."""
        learner, data = self._build(), self._data(0)

        def whole_stage(seed: Array) -> Array:
            key, sample = jax.random.key(seed), _stacked(*[data] * 6)
            state, _ = learner.begin_stage(key, learner.init(key, data), sample)
            state, _ = learner.end_stage(key, learner.step(key, state, data)[0], sample)
            return self._predict(learner, state).outputs

        exported = jax.export.export(jax.jit(whole_stage), platforms=["tpu", "cuda"])(0)
        _require("callback" not in exported.mlir_module(), "the learner calls back to Python")

    @functools.cached_property
    def _history(self) -> tuple[list[State], list[Info]]:
        """The states and infos through two stages of two steps."""
        learner, sample = self._learner, _stacked(*map(self._data, range(6)))
        begin, end = jax.jit(learner.begin_stage), jax.jit(learner.end_stage)
        states, infos = [jax.jit(learner.init)(self._key, self._data(0))], []
        for first in (0, 2):
            steps = [(self._step, self._data(seed)) for seed in (first, first + 1)]
            for function, data in ((begin, sample), *steps, (end, sample)):
                state, info = function(jax.random.key(len(states)), states[-1], data)
                states.append(state)
                infos.append(info)
        return states, infos

    def _data(self, seed: int) -> Any:
        if self._episodic:
            return Episode(support=_batch(seed, (2, 6), 6), query=_batch(seed + 999, (2, 6), 6))
        return _batch(seed, (8,), 7)

    def _predict(self, learner: Learner, state: State) -> Prediction:
        data = self._data(9)
        if self._episodic:
            support = trees.take(data.support, 0)
            return learner.predict(self._key, state, data.query.x[0], support=support)
        return learner.predict(self._key, state, data.x)


class _Small(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dropout(0.1)(nn.tanh(nn.BatchNorm()(nn.Dense(6, use_bias=False)(x))))
        return nn.Dense(3, name="head")(x)


_SMALL = from_linen(_Small(), head=("head",))


def _batch(seed: int, shape: tuple[int, ...], real: int) -> Batch:
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, shape)
    x = rng.normal(size=(*shape, 4)) + 2 * np.eye(4)[y]
    mask = np.broadcast_to(np.arange(shape[-1]) < real, shape)
    return Batch(x=jnp.float32(x), y=jnp.int32(y), mask=jnp.asarray(mask))


def _stacked(*items: Tree) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *items)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)
