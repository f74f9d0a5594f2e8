"""Online structured meta-learning."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from cljax import buffers, parts, trees
from cljax.checks import ChunkSize, Count, InputError, Positive, Rates, Speed, Steps, checked
from cljax.losses import cross_entropy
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
    optimizer: parts.Optimizer,
    *,
    pathways: Count = 6,
    search_episodes: Count = 192,
    search_rate: Positive = 0.1,
    fresh: Literal["random", "copy"] = "random",
    memory_size: Count = 200,
    replay_size: Count = 2,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = True,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """OSML: keeps a set of blocks at each layer, and finds a pathway through them for new data.

    A layer is a top-level entry of the model's parameters. At a stage's start each gets a fresh
    block, and with logits o the network is::

        layer l = sum over its blocks b of softmax(o_l)_b * block_lb

    The fresh blocks and o descend the adapted query loss, and each layer's argmax makes the
    pathway. Its blocks then learn from the new episodes, and from remembered ones that used them.
    A test takes the known pathway that best fits the support set.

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

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.osml(model, optax.sgd(0.1), pathways=2, memory_size=20)
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> state.extras.table[0].tolist()  # The first pathway takes block 0 of both layers.
        [0, 0]

    References:
        Yao et al., 2020, "Online Structured Meta-learning".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order, remat)
    return _Osml(**locals()).learner(hook_size=search_episodes)


class _Osml(parts.Algorithm):
    def init(self, key: Key, episodes: Episode) -> State:
        state = parts.initial_state(
            self.model, self.optimizer, key, trees.take(episodes.support, 0)
        )
        if not isinstance(state.params, dict):
            raise InputError("osml needs a model whose parameters are a dict of layers")
        table, zero = jnp.zeros((self.pathways, len(state.params)), jnp.int32), jnp.int32(0)
        return replace(
            state,
            params=jax.vmap(lambda _: state.params)(table),
            memory=buffers.empty((trees.take(episodes, 0), table[0]), capacity=self.memory_size),
            extras=Pathways(table=table, known=zero + 1, current=zero, steps=zero),
        )

    def search(self, key: Key, state: State, newcomers: Tree, sample: Episode) -> Tree:
        """The best block of each layer, and the fresh blocks as trained."""
        kept, rows = state.extras, jnp.arange(self.pathways)[:, None]
        offered = (((kept.table == rows) & (rows < kept.known)) | (rows == kept.known)).T
        optimizers = {"blocks": self.optimizer, "logits": optax.adam(self.search_rate)}
        both = optax.partition(optimizers, ("blocks", "logits"))

        def mixed(newcomers: Tree, logits: Array) -> Tree:
            blocks = trees.put(state.params, kept.known, newcomers)  # Dropped if the table is full.
            weights = jax.nn.softmax(logits, where=offered)
            return _by_layer(lambda leaf, w: trees.combination(w, leaf), weights, blocks)

        def advance(index: Array, carry: Tree) -> Tree:
            params, backward = jax.vjp(mixed, *carry[0])
            data = params, state.model_state, trees.take(sample, index), self.chunk_size
            _, gradient = parts.meta_gradient(
                jax.random.fold_in(key, index), self.inner.gradient, *data
            )
            return parts.update(both, carry[0], carry[1], backward(gradient))

        start = newcomers, jnp.zeros(offered.shape)
        steps = jnp.where(kept.steps > 0, trees.length(sample), 0)  # The first data need no search.
        (newcomers, logits), _ = jax.lax.fori_loop(0, steps, advance, (start, both.init(start)))
        return jnp.where(offered, logits, -jnp.inf).argmax(1), newcomers

    def begin_stage(self, key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        kept, (init_key, key) = state.extras, jax.random.split(key)
        if self.fresh == "random":
            newcomers, _ = self.model.init(init_key, sample.support.x[0, 0])
        else:
            newcomers = _along(state.params, kept.table[kept.current])
        path, newcomers = self.search(key, state, newcomers, sample)
        known = jnp.arange(self.pathways) < kept.known
        agreement = jnp.where(known, (kept.table == path[None]).sum(1), -1)
        wanted = agreement.max() < len(path)
        added = wanted & ~known.all()
        blocks, opt_state = (
            trees.put(state.params, kept.known, newcomers),
            self.optimizer.init(newcomers),
        )
        kept = replace(
            kept,
            table=kept.table.at[kept.known].set(path),
            known=kept.known + added,
            current=jnp.where(added, kept.known, agreement.argmax()),
        )
        info = {"pathway": kept.table[kept.current], "mixture_full": wanted & ~added}
        return replace(state, params=blocks, opt_state=opt_state, extras=kept), info

    def step(self, key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        kept, (add_key, draw_key, key) = state.extras, jax.random.split(key, 3)
        path = kept.table[kept.current]
        paths = jnp.tile(path, (trees.length(episodes), 1))
        (drawn, old_paths), held = buffers.sample(draw_key, state.memory, size=self.replay_size)
        drawn = parts.only(drawn, held & (old_paths == path[None]).any(1))

        def one(key: Key, episode: Episode, own: Array) -> Tree:
            params, shared = _along(state.params, own), (own == path).astype(jnp.float32)
            value, gradient = self.inner.gradient(params, key, state.model_state, episode)
            return value, shared, _by_layer(jnp.multiply, shared, gradient)

        # The remembered episodes come first, so that padding does not change their keys.
        joined, own = trees.concatenate((drawn, old_paths), (episodes, paths))
        (value, users, sums), count = parts.sum_episodes(key, one, joined, self.chunk_size, own)
        gradient = _by_layer(jnp.divide, jnp.maximum(users, 1), sums)
        moved, opt_state = parts.update(
            self.optimizer, _along(state.params, path), state.opt_state, gradient
        )
        blocks = _by_layer(lambda leaf, new, at: leaf.at[at].set(new), path, state.params, moved)
        real = parts.ordered_after(value, parts.is_real(episodes))
        memory = buffers.reservoir_add(add_key, state.memory, (episodes, paths), real)
        kept = replace(kept, steps=kept.steps + 1)
        state = replace(state, params=blocks, opt_state=opt_state, memory=memory, extras=kept)
        return state, {"loss": value / count, "components": kept.known}

    def predict(
        self, key: Key, state: State, x: Array, *, support: Batch | None = None
    ) -> Prediction:
        def one(path: Array) -> tuple[Array, Array]:
            return parts.contend(self.inner, key, state, support, x, _along(state.params, path))

        known, batched = jnp.arange(self.pathways) < state.extras.known, not trees.prefers_loops()
        outputs, misfits = trees.map_over(one, state.extras.table, vectorize=batched, active=known)
        best = jnp.where(known, misfits, jnp.inf).argmin()
        return Prediction(outputs=outputs, weights=jax.nn.one_hot(best, self.pathways))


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
