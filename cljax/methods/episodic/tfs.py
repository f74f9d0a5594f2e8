"""Training from scratch, and on everything."""

from dataclasses import replace

from cljax import parts, trees
from cljax.checks import ChunkSize, Rates, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.types import Episode, Info, Key, Learner, Loss, Model, State


@checked
def tfs(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Train from scratch: `maml`, with new weights and a new optimiser state at each stage.

    It has `maml`'s loss and arguments. At a stage's start::

        theta <- a fresh initialisation

    On a cumulative stream this is TOE, which trains on everything so far. Both restart once a
    stage, as Zhang et al. describe them, where Finn et al. restart for each episode.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.tfs(model, optax.sgd(0.1))
        >>> key = jax.random.key(0)
        >>> state = learner.init(key, episodes)
        >>> sample = jax.tree.map(lambda leaf: leaf[None], episodes)
        >>> new, _ = learner.begin_stage(jax.random.key(1), state, sample)
        >>> bool((new.params["head"]["kernel"] != state.params["head"]["kernel"]).all())
        True

    References:
        Finn et al., 2019, "Online Meta-Learning".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order, remat)
    base = parts.meta_learner(model, optimizer, inner.gradient, inner.predict, chunk_size)

    def begin_stage(key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        return base.init(key, trees.take(sample, 0)), {}

    return replace(base, begin_stage=begin_stage)
