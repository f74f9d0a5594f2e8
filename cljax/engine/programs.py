"""The functions of one run that the loop compiles: init, hooks, training steps and tests."""

from collections.abc import Callable
from dataclasses import field
from functools import partial

import jax
import jax.numpy as jnp

from cljax import trees
from cljax.checks import InputError
from cljax.data.streams import fetch
from cljax.engine import evaluation
from cljax.types import Array, Batch, Episode, Info, Key, Learner, Score, State, Tree, record

_INIT, _BEGIN, _STEP, _END, _TEST = range(5)


@record
class Context:
    """What a program knows of its run.

    Attributes:
        recipe: A `jax.tree_util.Partial` that builds the learner. Its arguments are traced, so
            runs and stages that differ only in float settings share their programs.
        views: The stream's pixel maps.
        index: The number of the stage, or of the test.
        start: The number of the first step in the plans.
        episode_devices: How many devices a meta-batch is spread over.
        score, online: As in `Run`.
    """

    recipe: Callable[[], Learner]
    views: Array | None
    seed: Array
    index: Array
    start: Array
    episode_devices: int = field(metadata={"static": True})
    score: Score | None = field(metadata={"static": True})
    online: bool = field(metadata={"static": True})

    def key(self, purpose: int) -> Key:
        """Keys depend on the seed and the position alone, so a run can resume anywhere."""
        key = jax.random.fold_in(jax.random.key(self.seed), purpose)
        return jax.random.fold_in(key, self.index)


def init(inputs: Array, context: Context, plans: Tree) -> State:
    data = fetch(inputs, context.views, trees.take(plans, 0))
    return context.recipe().init(context.key(_INIT), data)


def begin_stage(inputs: Array, state: State, context: Context, plans: Tree) -> tuple[State, Info]:
    sample = fetch(inputs, context.views, plans)
    return context.recipe().begin_stage(context.key(_BEGIN), state, sample)


def end_stage(inputs: Array, state: State, context: Context, plans: Tree) -> tuple[State, Info]:
    sample = fetch(inputs, context.views, plans)
    return context.recipe().end_stage(context.key(_END), state, sample)


def train(shared: Tree, state: State, context: Context, plans: Tree) -> tuple[State, Info]:
    """Takes the first `count` steps of `plans`, where `shared` is (inputs, count)."""
    learner = context.recipe()

    def step(key: Key, state: State, data: Batch | Episode) -> tuple[State, Info]:
        new, info = learner.step(key, state, data)
        if "loss" not in info or jnp.ndim(info["loss"]):
            raise InputError('a learner\'s step must give one number as info["loss"]')
        if context.online:
            sums = evaluation.sums(
                learner, key, state, data, context.score, context.episode_devices
            )
            total = sums["correct" if context.score is None else "score"].sum()
            info = info | {"online_total": total, "online_count": sums["count"].sum()}
        return new, info

    return _repeat(step, _STEP, shared, state, context, plans)


def test(shared: Tree, state: State, context: Context, plans: Tree, allowed: Array | None) -> Info:
    """`evaluation.sums` for each step of `plans`."""
    learner = context.recipe()

    def step(key: Key, _: None, data: Batch | Episode) -> tuple[None, Info]:
        options = context.score, context.episode_devices, allowed
        return None, evaluation.sums(learner, key, state, data, *options)

    return _repeat(step, _TEST, shared, None, context, plans)[1]


def memorisation(inputs: Array, state: State, context: Context) -> Array:
    """The accuracy on the filled part of a stream learner's memory."""
    learner, memory = context.recipe(), state.memory

    def is_correct(example: Tree) -> Array:
        prediction = learner.predict(context.key(_TEST), state, example["x"][None])
        return prediction.probabilities()[0].argmax() == example["y"]

    correct = jax.lax.map(is_correct, memory.data, batch_size=500)
    return jnp.mean(correct, where=memory.arrival >= 0)


def _repeat(
    step: Callable[[Key, Tree, Tree], tuple[Tree, Info]],
    purpose: int,
    shared: Tree,
    carry: Tree,
    context: Context,
    plans: Tree,
) -> tuple[Tree, Info]:
    """A scan with a traced length, so that one program serves every stage and every remainder."""
    inputs, count = shared
    numbers = context.start + jnp.arange(trees.length(plans))
    keys = jax.vmap(partial(jax.random.fold_in, context.key(purpose)))(numbers)

    @jax.jit
    def advance(index: Array, carry: Tree) -> tuple[Tree, Info]:
        return step(keys[index], carry, fetch(inputs, context.views, trees.take(plans, index)))

    def body(index: Array, both: tuple[Tree, Info]) -> tuple[Tree, Info]:
        carry, info = advance(index, both[0])
        return carry, trees.put(both[1], index, info)

    _, info = jax.eval_shape(advance, count, carry)
    infos = jax.tree.map(lambda leaf: jnp.zeros((len(keys), *leaf.shape), leaf.dtype), info)
    return jax.lax.fori_loop(0, count, body, (carry, infos))
