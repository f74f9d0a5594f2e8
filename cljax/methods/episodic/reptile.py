"""Reptile."""

import optax

from cljax import parts
from cljax.checks import ChunkSize, Rates, Steps, checked
from cljax.losses import cross_entropy
from cljax.types import Episode, Key, Learner, Loss, Model, Tree


@checked
def reptile(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    inner_rate: Rates = 0.1,
    inner_steps: Steps = 3,
    test_steps: Steps = 20,
    transductive: bool = True,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Reptile: moves the starting point towards the weights that each episode adapts to.

    With phi the weights after `inner_steps` steps from theta, the optimiser is given::

        gradient = mean over episodes of (theta - phi)

    So `optax.sgd` is the paper's rule. Each inner step is plain gradient descent on the whole
    episode, support set and queries together, where the paper has Adam on mini-batches. With one
    step it is joint training, which learns nothing from random labels. Nothing trains it to adapt
    in a few steps, so by default a test takes more than `maml`, whose arguments it has.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.reptile(model, optax.sgd(0.1), inner_steps=2)
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, episodes), episodes)
        >>> info["loss"].shape
        ()

    References:
        Nichol et al., 2018, "On First-Order Meta-Learning Algorithms".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order=True)

    def displacement(params: Tree, key: Key, model_state: Tree, episode: Episode) -> Tree:
        examples = parts.joined(episode.support, episode.query)
        adapted, path = inner.adapt(key, params, model_state, examples)
        return path[-1], optax.tree.sub(params, adapted)

    return parts.meta_learner(model, optimizer, displacement, inner.predict, chunk_size)
