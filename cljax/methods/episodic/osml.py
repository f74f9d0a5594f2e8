"""Online structured meta-learning."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import buffers, trees
from cljax.checks import ChunkSize, Count, InputError, Positive, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.methods.common import descend, once
from cljax.methods.episodic import parts
from cljax.methods.episodic.point import InnerLoop
from cljax.types import (
    Array,
    Batch,
    Episode,
    Info,
    Key,
    Learner,
    Loss,
    Model,
    Prediction,
    State,
    Tree,
    record,
)


@record
class Pathways:
    """The graph over the blocks. The state's `params` holds P blocks for each layer.

    Attributes:
        table: Each pathway's block in each layer [P, L]. Pathway p may add block p to any layer.
        known: How many rows of the table are filled [].
        current: The row in training [].
        steps: The steps taken so far [].
    """

    table: Array
    known: Array
    current: Array
    steps: Array


@checked
def osml(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    pathways: Count = 6,
    search_episodes: Count = 192,
    search_rate: Positive = 0.1,
    fresh: Literal["random", "copy"] = "random",
    memory_size: Count = 200,
    replay_size: Count = 2,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = True,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """A set of blocks at each layer, and a pathway through them for new data (Yao et al., 2020).

    A layer is a top-level entry of the model's parameters. At a stage's start each gets a fresh
    block. Those blocks and a softmax over each layer's blocks descend the adapted query loss, and
    the argmax is the pathway. Its blocks then learn from the new episodes, and from remembered
    ones that used them. A test takes the known pathway that best fits the support set.

    This follows summaries of the paper. It searches once a stage, not once an episode, and mixes
    blocks' weights, not their outputs; for a linear block the two are the same. The other
    arguments are `maml`'s.

    Args:
        pathways: The most pathways, and the most blocks in a layer.
        search_episodes: The episodes that a search uses.
        search_rate: Adam's step size for the softmax's logits.
        fresh: Whether a fresh block is newly initialised, or copies the current pathway's.
        memory_size: The episodes kept.
        replay_size: The episodes drawn from them in a step.
    """
    inner = InnerLoop(
        network=parts.Network(model, loss, transductive, stochastic=True),
        rate=inner_rate,
        steps=inner_steps,
        test_steps=test_steps,
        first_order=first_order,
        remat=remat,
    )

    def init(key: Key, episodes: Episode) -> State:
        state = parts.starter(model, optimizer)(key, episodes)
        if not isinstance(state.params, dict):
            raise InputError("osml needs a model whose parameters are a dict of layers")
        table, zero = jnp.zeros((pathways, len(state.params)), jnp.int32), jnp.int32(0)
        return replace(
            state,
            params=jax.vmap(lambda _: state.params)(table),
            memory=buffers.empty((trees.take(episodes, 0), table[0]), capacity=memory_size),
            extras=Pathways(table=table, known=zero + 1, current=zero, steps=zero),
        )

    def search(key: Key, state: State, newcomers: Tree, sample: Episode) -> tuple[Array, Tree]:
        """The best block of each layer, and the fresh blocks as trained."""
        kept: Pathways = state.extras
        rows = jnp.arange(pathways)[:, None]
        offered = (((kept.table == rows) & (rows < kept.known)) | (rows == kept.known)).T
        both = optax.partition(
            {"blocks": optimizer, "logits": optax.adam(search_rate)}, ("blocks", "logits")
        )

        def mixed(newcomers: Tree, logits: Array) -> Tree:
            blocks = trees.put(state.params, kept.known, newcomers)  # Dropped if the table is full.
            weights = jax.nn.softmax(logits, where=offered)
            return _by_layer(lambda leaf, w: jnp.tensordot(w, leaf, 1), weights, blocks)

        def advance(index: Array, carry: Tree) -> Tree:
            (point, opt_state), episodes = carry, trees.take(sample, index)
            params, backward = jax.vjp(mixed, *point)
            _, gradient = inner.meta_gradient(
                jax.random.fold_in(key, index), params, state.model_state, episodes, chunk_size
            )
            updates, opt_state = both.update(backward(gradient), opt_state, point)
            return optax.apply_updates(point, updates), opt_state

        start = newcomers, jnp.zeros(offered.shape)
        steps = jnp.where(kept.steps > 0, trees.length(sample), 0)  # The first data need no search.
        (newcomers, logits), _ = jax.lax.fori_loop(0, steps, advance, (start, both.init(start)))
        return jnp.where(offered, logits, -jnp.inf).argmax(1), newcomers

    def begin_stage(key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        kept: Pathways = state.extras
        init_key, key = jax.random.split(key)
        if fresh == "random":
            newcomers, _ = model.init(init_key, sample.support.x[0, 0])
        else:
            newcomers = _along(state.params, kept.table[kept.current])
        path, newcomers = search(key, state, newcomers, sample)
        agreement = jnp.where(
            jnp.arange(pathways) < kept.known, (kept.table == path[None]).sum(1), -1
        )
        wanted = agreement.max() < len(path)
        added = wanted & (kept.known < pathways)
        kept = replace(
            kept,
            table=kept.table.at[kept.known].set(path),
            known=kept.known + added,
            current=jnp.where(added, kept.known, agreement.argmax()),
        )
        blocks = trees.put(state.params, state.extras.known, newcomers)
        info = {"pathway": kept.table[kept.current], "mixture_full": wanted & ~added}
        return replace(state, params=blocks, opt_state=optimizer.init(newcomers), extras=kept), info

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        kept: Pathways = state.extras
        add_key, draw_key, key = jax.random.split(key, 3)
        path = kept.table[kept.current]
        paths = jnp.tile(path, (trees.length(episodes), 1))
        (drawn, old_paths), held = buffers.sample(draw_key, state.memory, size=replay_size)
        drawn = parts.only(drawn, held & (old_paths == path[None]).any(1))

        def one(key: Key, episode: Episode, own: Array) -> Tree:
            value, gradient = inner.gradient(
                _along(state.params, own), key, state.model_state, episode
            )
            shared = (own == path).astype(jnp.float32)
            return value, shared, _by_layer(jnp.multiply, shared, gradient)

        # The remembered episodes come first, so that padding does not change their keys.
        joined, own = trees.concatenate((drawn, old_paths), (episodes, paths))
        (value, users, sums), count = parts.sum_episodes(key, one, joined, chunk_size, own)
        gradient = _by_layer(jnp.divide, jnp.maximum(users, 1), sums)
        moved = descend(optimizer, replace(state, params=_along(state.params, path)), gradient)
        blocks = _by_layer(
            lambda leaf, new, at: leaf.at[at].set(new), path, state.params, moved.params
        )
        memory = buffers.reservoir_add(
            add_key, state.memory, (episodes, paths), once(value, parts.is_real(episodes))
        )
        state = replace(
            moved, params=blocks, memory=memory, extras=replace(kept, steps=kept.steps + 1)
        )
        return state, {"loss": value / count, "components": kept.known}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        data, known = (
            (key, state.model_state, parts.required(support), x),
            jnp.arange(pathways) < state.extras.known,
        )
        outputs, misfits = trees.map_over(
            lambda path: inner.contend(_along(state.params, path), *data),
            state.extras.table,
            vectorize=not trees.prefers_loops(),
            active=known,
        )
        best = jnp.where(known, misfits, jnp.inf).argmin()
        return Prediction(outputs=outputs, weights=jax.nn.one_hot(best, pathways))

    return Learner(
        init=init, step=step, predict=predict, begin_stage=begin_stage, hook_size=search_episodes
    )


def _by_layer(function: Callable[..., Array], values: Array, *layers: dict[str, Tree]) -> Tree:
    """`function(*leaves, value)` for each leaf, with its layer's row of `values`."""
    return {
        name: jax.tree.map(
            lambda *leaves, v=value: function(*leaves, v), *(tree[name] for tree in layers)
        )
        for name, value in zip(sorted(layers[0]), values, strict=True)
    }


def _along(blocks: dict[str, Tree], path: Array) -> Tree:
    """The network that a pathway picks out."""
    return _by_layer(lambda leaf, at: leaf[at], path, blocks)
