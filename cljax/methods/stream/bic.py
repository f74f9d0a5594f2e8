"""Bias correction."""

from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import buffers, losses, parts, trees
from cljax.checks import Count, Natural, Positive, checked
from cljax.types import Array, Batch, Info, Key, Learner, Model, Prediction, State
from cljax.vectors import checksums

_FITTING_STEPS = 500
_SHIFT_PENALTY = 0.05


@checked
def bic(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    memory_size: Count = 500,
    memory_per_class: Natural = 0,
    replay_size: Count = 32,
    candidates: Count = 50_000,
    mixing: Literal["union", "equal"] = "union",
    temperature: Positive = 2.0,
    held_out_parts: Count = 10,
) -> Learner:
    """BiC: replays and distils, and then corrects the new classes' logits with a fitted line.

    Over the stage and iCaRL's memory together, with l the old classes' share of all so far::

        L = (1 - l) CE(f(x), y) + l KD(f(x), the last stage's corrected f(x))

    Each later stage holds out a set of old exemplars and new examples, with equal numbers of each
    class. At its end, the new classes' logits z become a z + b, where a and b minimise::

        the cross-entropy on that set + 0.05 b^2

    The correction lasts until the next stage begins, and goes on in that stage's teacher. A class
    that comes back counts as new. A set with no room for every class takes old and new ones in
    turn. If either kind has no example to spare, nothing is corrected.

    Args:
        memory_size: The examples that the memory holds, in equal shares for the classes so far.
        memory_per_class: If not 0, the most exemplars of one class, so the memory fills as
            classes arrive.
        replay_size: The examples in one draw from the memory.
        candidates: The most examples of a stage that exemplars are chosen among.
        mixing: Weight the stage and the memory by their sizes, as the paper does by shuffling them
            together, or equally, as online replay does.
        temperature: Divides both networks' logits in the distillation.
        held_out_parts: The held-out set is the memory's size over this.

    Examples:
        >>> import cljax, jax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = cljax.bic(model, optax.sgd(0.1), memory_size=60)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, batch)
        >>> state.extras["held_out"].capacity, state.extras["line"][:, 0].tolist()
        (6, [1.0, 0.0])

    References:
        Wu et al., 2019, "Large Scale Incremental Learning".
    """
    room = max(memory_size // held_out_parts, 2)

    def objective(state: State, logits: Array, taught: Array, labels: Array) -> Array:
        taught = _corrected(state.extras["line"], taught)
        return parts.balanced_distillation(state, logits, taught, labels, temperature)

    def trainable(state: State, batch: Batch) -> Array:
        held = parts.stored_examples(state.extras["held_out"])
        same = checksums(batch.x)[:, None] == state.extras["held_out"].data["checksum"][None]
        return batch.mask & ~(same & held.mask[None]).any(1)

    sizes = memory_size, memory_per_class, replay_size, candidates
    base = parts.exemplar_learner(model, optimizer, objective, *sizes, mixing, trainable=trainable)

    def init(key: Key, batch: Batch) -> State:
        state = base.init(key, batch)
        example = trees.take(parts.examples_of(batch, checksum=checksums(batch.x)), 0)
        line = _line(jnp.array([1.0, 0.0]), state.extras["old"])
        return parts.with_extras(state, line=line, held_out=buffers.empty(example, capacity=room))

    def begin_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        state, info = base.begin_stage(key, state, sample)
        pool = parts.joined(parts.stored_examples(state.memory), parts.flattened(sample))
        rows, real = _balanced(key, pool, state.extras["current"], parts.seen_classes(state), room)
        held = trees.take(pool, rows)
        examples = parts.examples_of(held, checksum=checksums(held.x))
        empty = buffers.empty(trees.take(examples, 0), capacity=room)
        held_out = buffers.append(empty, examples, real & parts.absent_classes(state).any())
        return parts.with_extras(state, held_out=held_out), info

    def end_stage(key: Key, state: State, sample: Batch) -> tuple[State, Info]:
        held, new = parts.stored_examples(state.extras["held_out"]), state.extras["current"]
        logits = parts.outputs_in_chunks(key, model, state, held.x)
        fitted = _fit(logits, held, new, parts.seen_classes(state))
        state, _ = base.end_stage(key, parts.with_extras(state, line=_line(fitted, new)), sample)
        return state, {"scale": fitted[0], "shift": fitted[1]}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        found = base.predict(key, state, x, support=support)
        corrected = _corrected(state.extras["line"], found.outputs[0])[None]
        training = state.extras["current"].any()
        return replace(found, outputs=jnp.where(training, found.outputs, corrected))

    return replace(base, init=init, begin_stage=begin_stage, end_stage=end_stage, predict=predict)


def _line(fitted: Array, new: Array) -> Array:
    """Each class's scale and shift [2, D]."""
    return jnp.where(new[None], fitted[:, None], jnp.array([[1.0], [0.0]]))


def _corrected(line: Array, logits: Array) -> Array:
    return logits * line[:1] + line[1:]


def _fit(logits: Array, held: Batch, new: Array, seen: Array) -> Array:
    """The scale and the shift. The held-out classes of a kind, old or new, stand for all of it."""
    counts, kinds = jnp.zeros(len(seen)).at[held.y].add(held.mask), new.astype(int)
    classes, present = (jnp.zeros(2).at[kinds].add(some) for some in (seen, counts > 0))
    shares = classes / jnp.maximum(present * seen.sum(), 1) * (present > 0).all()
    weights = held.mask * shares[kinds[held.y]] / jnp.maximum(counts[held.y], 1)

    def objective(fitted: Array) -> Array:
        corrected = losses.among(seen, _corrected(_line(fitted, new), logits))
        each = jnp.where(held.mask, losses.cross_entropy(corrected, held.y), 0)
        return (weights * each).sum() + _SHIFT_PENALTY * fitted[1] ** 2

    adam = optax.adam(optax.cosine_decay_schedule(0.05, _FITTING_STEPS))
    start = jnp.array([1.0, 0.0])

    def step(_: Array, both: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        return parts.update(adam, *both, jax.grad(objective)(both[0]))

    return jax.lax.fori_loop(0, _FITTING_STEPS, step, (start, adam.init(start)))[0]


def _balanced(key: Key, pool: Batch, new: Array, seen: Array, count: int) -> tuple[Array, Array]:
    """Random rows [count], one of each class in turn, and which are real. Half a class stays."""
    labels, noise = jnp.where(pool.mask, pool.y, len(seen)), jax.random.uniform(key, pool.y.shape)
    ranks = buffers.ranks_in_class(labels, noise)
    sizes = jnp.zeros(len(seen) + 1, int).at[labels].add(1)
    allowed = pool.mask & (ranks < sizes[labels] // 2)
    # Ties are broken by class, and not by example, or large classes would win them.
    turns = jax.random.permutation(jax.random.fold_in(key, 1), len(seen) + 1)
    # The first round, which may not fit, alternates between old and new classes.
    places = buffers.ranks_in_class(jnp.pad(seen.astype(int) + new, (0, 1)), turns)
    rows = jnp.lexsort((turns[labels], places[labels] * (ranks == 0), ranks, ~allowed))[:count]
    return rows, allowed[rows]
