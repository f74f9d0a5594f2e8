"""The functions of one run that the loop compiles: init, hooks, training steps and tests.

Each takes what all runs share first. The states that they take and give are stripped of frozen
weights, which come from there.
"""

from collections.abc import Callable
from dataclasses import field, replace

import jax
import jax.numpy as jnp

from cljax import frozen, trees
from cljax.checks import InputError
from cljax.data.streams import fetch
from cljax.engine import evaluation
from cljax.engine.evaluation import Judge
from cljax.types import Array, Batch, Info, Key, Learner, Prediction, Stage, State, Tree, record

_INIT, _BEGIN, _STEP, _END, _TEST, _REVIEW, _SOLVE = range(7)


@record
class Shared:
    """What the runs of a group have one copy of.

    Attributes:
        inputs: The stream's inputs, unless they stay on the host.
        weights: The frozen weights, by their hashes.
        count: How many of the plans' steps to take.
    """

    inputs: Array | None
    weights: dict[str, Tree] = field(default_factory=dict)
    count: Array | None = None


@record
class Context:
    """What a program knows of its run.

    Attributes:
        recipe: A `jax.tree_util.Partial` that builds the learner from a `Stage`. Its arguments
            are traced, so runs and stages that differ only in float settings share programs.
        views: The stream's pixel maps.
        stage: Where the first of the plans' steps is.
        online: Whether to predict each step's data before training on it.
    """

    recipe: Callable[[Stage], Learner]
    views: Array | None
    seed: Array
    stage: Stage
    judge: Judge
    online: bool = field(default=False, metadata={"static": True})

    @property
    def learner(self) -> Learner:
        return self.recipe(self.stage)

    def key(self, purpose: int, index: Array | None = None) -> Key:
        """Keys depend on the seed and the position alone, so a run can resume anywhere."""
        key = jax.random.fold_in(jax.random.key(self.seed), purpose)
        return jax.random.fold_in(key, self.stage.index if index is None else index)

    def step_keys(self, purpose: int, plans: Tree) -> Key:
        numbers = self.stage.step + jnp.arange(trees.length(plans))
        return jax.vmap(jax.random.fold_in, (None, 0))(self.key(purpose), numbers)


def init(shared: Shared, context: Context, plans: Tree) -> State:
    data = fetch(shared.inputs, context.views, trees.take(plans, 0))
    return frozen.stripped(context.learner.init(context.key(_INIT), data))


def grow(shared: Shared, old: State, context: Context, fresh: State) -> State:
    return frozen.stripped(context.learner.grow(*frozen.restored((old, fresh), shared.weights)))


def begin_stage(shared: Shared, state: State, context: Context, plans: Tree) -> tuple[State, Info]:
    sample = fetch(shared.inputs, context.views, plans)
    return _call(context.learner.begin_stage, context.key(_BEGIN), shared, state, sample)


def end_stage(shared: Shared, state: State, context: Context, plans: Tree) -> tuple[State, Info]:
    sample = fetch(shared.inputs, context.views, plans)
    return _call(context.learner.end_stage, context.key(_END), shared, state, sample)


def solve(shared: Shared, state: State, context: Context) -> State:
    return _call(context.learner.solve, context.key(_SOLVE), shared, state)


def train(
    shared: Shared, state: State, context: Context, plans: Tree, fresh: Array | None
) -> tuple[State, Info]:
    """Takes the first `shared.count` steps of `plans`. `fresh` marks their first showings."""
    keys = context.step_keys(_STEP, plans)

    def step(index: Array, state: State, data: Tree) -> tuple[State, Info]:
        learner = context.recipe(replace(context.stage, step=context.stage.step + index))
        is_new = None if fresh is None else fresh[index]
        given = replace(data, fresh=is_new) if learner.asks_fresh and fresh is not None else data
        new, info = _call(learner.step, keys[index], shared, state, given)
        if "loss" not in info or jnp.ndim(info["loss"]):
            raise InputError('a learner\'s step must give one number as info["loss"]')
        if "online_outputs" in info:
            found = Prediction(outputs=info.pop("online_outputs")[None], weights=jnp.ones(1))
            learner = replace(learner, predict=lambda *_, **__: found)
        if context.online:
            unseen = data if is_new is None else replace(data, mask=is_new)
            whole = frozen.restored(state, shared.weights)
            info = info | evaluation.online(learner, keys[index], whole, unseen, context.judge)
        return new, info

    return _repeat(step, shared, state, context, plans)


def review_start(shared: Shared, state: State, context: Context) -> Tree:
    return _call(
        getattr(context.learner.review, "start", None), context.key(_REVIEW), shared, state
    )


def review_add(shared: Shared, total: Tree, context: Context, plans: Tree, state: State) -> Tree:
    keys, add = context.step_keys(_REVIEW, plans), getattr(context.learner.review, "add", None)

    def step(index: Array, total: Tree, data: Tree) -> tuple[Tree, Info]:
        return _call(add, keys[index], shared, state, total, data), {}

    return _repeat(step, shared, total, context, plans)[0]


def review_finish(shared: Shared, state: State, context: Context, total: Tree) -> Tree:
    finish = getattr(context.learner.review, "finish", None)
    return _call(finish, context.key(_REVIEW, -1 - context.stage.index), shared, state, total)


def test(shared: Shared, state: State, context: Context, plans: Tree, places: Array) -> Info:
    """`evaluation.sums` for each step of `plans`. `places` [steps, 2] has its test and number."""
    learner, state = context.learner, frozen.restored(state, shared.weights)

    def step(index: Array, _: None, data: Tree) -> tuple[None, Info]:
        test, number = places[index]
        key = jax.random.fold_in(context.key(_TEST, test), number)
        return None, evaluation.sums(learner, key, state, data, context.judge.of_test(test))

    return _repeat(step, shared, None, context, plans)[1]


def memorisation(shared: Shared, state: State, context: Context) -> Array:
    """The accuracy on the filled part of a stream learner's memory."""
    learner, state = context.learner, frozen.restored(state, shared.weights)

    def is_correct(example: Tree) -> Array:
        alone = Batch(x=example["x"][None], y=example["y"][None], mask=jnp.ones(1, bool))
        return evaluation.sums(learner, context.key(_TEST), state, alone, context.judge)["correct"]

    correct = jax.lax.map(is_correct, state.memory.data, batch_size=500)[:, 0]
    return jnp.mean(correct, where=state.memory.arrival >= 0)


def _call(function: Tree, key: Key, shared: Shared, *arguments: Tree) -> Tree:
    """Calls one of a learner's functions, which sees the frozen weights in place."""
    return frozen.stripped(function(key, *frozen.restored(arguments, shared.weights)))


def _repeat(
    step: Callable[[Array, Tree, Tree], tuple[Tree, Info]],
    shared: Shared,
    carry: Tree,
    context: Context,
    plans: Tree,
) -> tuple[Tree, Info]:
    """A scan with a traced length, so that one program serves every stage and every remainder."""

    @jax.jit
    def advance(index: Array, carry: Tree) -> tuple[Tree, Info]:
        return step(index, carry, fetch(shared.inputs, context.views, trees.take(plans, index)))

    def body(index: Array, both: tuple[Tree, Info]) -> tuple[Tree, Info]:
        carry, info = advance(index, both[0])
        return carry, trees.put(both[1], index, info)

    if not isinstance(shared.count, jax.core.Tracer):  # Debugging: each step gets real numbers.
        each = []
        for index in jnp.arange(shared.count):
            carry, info = advance(index, carry)
            each.append(info)
        return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    _, info = jax.eval_shape(advance, shared.count, carry)
    length = trees.length(plans)
    infos = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), info)
    return jax.lax.fori_loop(0, shared.count, body, (carry, infos))
