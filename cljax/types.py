"""The records that every part of cljax shares."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

Array: TypeAlias = jax.Array
Key: TypeAlias = jax.Array
Scalar: TypeAlias = float | jax.Array
Tree: TypeAlias = Any
Info: TypeAlias = dict[str, Array]
Loss: TypeAlias = Callable[[Array, Array], Array]
"""(outputs [N, ...], targets [N, ...]) -> the loss of each example [N]."""

T = TypeVar("T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def record(cls: type[T]) -> type[T]:
    """Makes a class a frozen, keyword-only dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, kw_only=True)(cls))


def as_float(x: Array) -> Array:
    """Reads bytes as 0 to 1, and leaves anything else alone."""
    return x.astype(jnp.float32) * (1 / 255) if x.dtype == jnp.uint8 else x


@record
class Batch:
    """N examples.

    Attributes:
        x: Inputs [N, ...]. Models read uint8 as 0 to 1.
        y: Targets [N, ...].
        mask: Booleans [N], false for padding.
        fresh: Booleans [N], true where an example is shown for the first time. Only a learner
            that `asks_fresh` gets them from the engine.
        weights: How much each example counts [N], for the closed-form learners. None counts each
            once.
    """

    x: Any
    y: Any
    mask: Any
    fresh: Any = None
    weights: Any = None


@record
class Episode:
    """One few-shot problem. A meta-batch has a leading axis on every leaf."""

    support: Batch
    query: Batch


def map_batches(function: Callable[[Batch], Batch], data: Tree) -> Tree:
    """Applies `function` to a batch, or to both halves of an episode."""
    return jax.tree.map(function, data, is_leaf=lambda node: isinstance(node, Batch))


@record
class Prediction:
    """What each of C components predicts for N inputs. Most learners have one component.

    Attributes:
        outputs: Logits, or regression outputs [C, N, D].
        weights: The components' weights, which sum to 1 [C].
        scatter: Each one's `parts.log_scatter` of the support set [C], which `sharpened` reads.
    """

    outputs: Array
    weights: Array
    scatter: Array | None = None

    def probabilities(self) -> Array:
        """The predictive distribution over classes [N, D]."""
        return self._mixed(jax.nn.softmax(self.outputs))

    def mean(self) -> Array:
        """The predictive mean of a regression [N, D]."""
        return self._mixed(self.outputs)

    def _mixed(self, each: Array) -> Array:
        return jnp.einsum("c,cnd->nd", self.weights, each, precision="highest")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Score:
    """What a regression is judged by: the mean of `function(predictions, targets)` [N]."""

    name: str
    function: Loss
    higher_is_better: bool = False


@record
class State:
    """All that a learner knows. No step or hook changes its structure, shapes or dtypes.

    Attributes:
        params: What the optimiser trains.
        model_state: The network's other variables, such as running statistics.
        opt_state: The optimiser's state.
        memory: The replay buffer, if the method has one.
        extras: Whatever else the method keeps.
    """

    params: Tree
    model_state: Tree
    opt_state: Tree
    memory: Any = None
    extras: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mode:
    """How a network runs.

    Attributes:
        stochastic: Whether dropout and augmentation are on.
        statistics: What batch norm uses. "batch" means the rows that `mask` selects, so the
            support set's statistics are those of support and queries joined, with only the
            support set unmasked.
    """

    stochastic: bool
    statistics: Literal["batch", "running"]


TRAIN = Mode(stochastic=True, statistics="batch")
EVALUATE = Mode(stochastic=False, statistics="running")


class Apply(Protocol):
    def __call__(
        self,
        key: Key,
        params: Tree,
        model_state: Tree,
        x: Array,
        *,
        mode: Mode,
        mask: Array | None = None,
    ) -> tuple[Array, Tree]: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """All that a method knows of a network.

    Attributes:
        init: (key, x) -> (params, model_state).
        apply: (key, params, model_state, x, *, mode, mask) -> (outputs, model_state).
        features: Like `apply`, but gives the input of the last layer. Optional.
        head: The path of the last layer in `params`. Optional.
        dense_inputs: Like `apply`, but gives the path and the input of each dense layer, in the
            order of their calls. Optional.
    """

    init: Callable[[Key, Array], tuple[Tree, Tree]]
    apply: Apply
    features: Apply | None = None
    head: tuple[str, ...] | None = None
    dense_inputs: Callable[..., tuple[list[tuple[tuple[str, ...], Array]], Tree]] | None = None


class Predict(Protocol):
    def __call__(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction: ...


def no_hook(key: Key, state: State, data: Tree) -> tuple[State, Info]:
    """The hook of a learner that ignores stage boundaries."""
    return state, {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fold:
    """A computation over one whole pass of a stage, such as an exact Fisher or class means.

    The engine calls `add` on every batch of the stage's first epoch, so it meets each example
    once, and only one batch is in memory at a time.

    Attributes:
        start: (key, state) -> the total of no data. Its shapes never change.
        add: (key, state, total, data) -> total.
        finish: (key, state, total) -> (state, info).
    """

    start: Callable[[Key, State], Tree]
    add: Callable[[Key, State, Tree, Any], Tree]
    finish: Callable[[Key, State, Tree], tuple[State, Info]]


@record
class Stage:
    """Where in its stream a step is. Schedules are functions of this.

    Attributes:
        index: The stage's number, from 0.
        start: The steps that came before the stage.
        steps: The stage's length in steps.
        step: The steps taken in it so far.
        count: The number of stages, with those of earlier runs. Unlike the others it is never
            traced, so it can decide an array's shape. For a model that is given a few rows at a
            time, it is a bound that doubles when it is reached.
    """

    index: Any
    start: Any
    steps: Any
    step: Any
    count: int = dataclasses.field(default=1, metadata={"static": True})


def padded_state(old: Tree, fresh: Tree) -> Tree:
    """A state with room for more classes: `fresh`, with `old` in the corner of every array."""

    def fill(kept: Array, new: Array) -> Array:
        if kept.shape == new.shape:
            return kept
        return jax.lax.dynamic_update_slice(new, kept, (0,) * new.ndim)

    return jax.tree.map(fill, old, fresh)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """A method, as pure functions. `data` is a `Batch`, or a meta-batch of `Episode`s.

    Attributes:
        init: (key, data) -> state.
        step: (key, state, data) -> (state, info). `info` holds at least "loss". A learner that
            takes a batch one row after another may add "online_outputs": the logits that it
            predicted for each row just before learning it. Test-then-train then scores those.
        predict: (key, state, x, *, support=None) -> Prediction.
        begin_stage: (key, state, sample) -> (state, info), before a stage's first step. `sample`
            is some of the stage's `data`, stacked on a new leading axis.
        end_stage: The same, after the stage's last step.
        hook_size: How many examples or episodes those hooks want. `sample` is the stage's first
            ceil(hook_size / batch_size) batches, but never more than one epoch.
        hook_padding: Whether a sample may end in batches that are all padding, so that stages of
            like length share one compiled hook.
        review: A `Fold` over the whole stage, after its last step and before `end_stage`.
        solve: (key, state) -> state. The engine calls it before each round of predictions, so
            that costly work, such as solving a linear system, is done once and not in `step`.
            `predict` must be right without it, unless it is the method's only training, as in
            `gdumb`.
        grow: (old, fresh) -> state, where `old` is the state of this method with fewer classes,
            and `fresh` is this learner's `init`. By default, old values fill each array's corner.
            A closed-form learner may gain columns too, in which its earlier examples had 0.
        asks_fresh: Whether the batches of `step` should say which examples are `fresh`.
        novelty: (state, x) -> how unlike every known class each input is [N], if the method has a
            measure of its own.
        subtract: (state, batch) -> the state as if it had never met the batch, if that is exact.
    """

    init: Callable[[Key, Any], State]
    step: Callable[[Key, State, Any], tuple[State, Info]]
    predict: Predict
    begin_stage: Callable[[Key, State, Any], tuple[State, Info]] = no_hook
    end_stage: Callable[[Key, State, Any], tuple[State, Info]] = no_hook
    hook_size: int = 1
    review: Fold | None = None
    solve: Callable[[Key, State], State] | None = None
    grow: Callable[[State, State], State] = padded_state
    asks_fresh: bool = False
    novelty: Callable[[State, Array], Array] | None = None
    subtract: Callable[[State, Batch], State] | None = None
    hook_padding: bool = False
