"""Model-agnostic meta-learning, trained on through every stage."""

from cljax import parts
from cljax.checks import ChunkSize, Rates, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.types import Learner, Loss, Model


@checked
def maml(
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
    """MAML: learns a starting point from which a few gradient steps solve an episode.

    From the weights theta, each episode takes `inner_steps` steps on its support set::

        phi <- phi - inner_rate * gradient of loss(phi; support), starting at phi = theta
        L = mean over episodes of loss(phi; queries)

    It trains on through every stage, and does nothing to prevent forgetting.

    Args:
        inner_rate: The inner loop's step size. In Python, a dict may give one for each layer.
        inner_steps: The inner loop's steps in training.
        test_steps: Its steps in testing.
        first_order: Leave second derivatives out of the meta-gradient.
        transductive: Normalise queries by their own statistics, not the support set's.
        remat: Save memory by recomputing each inner step in the backward pass.
        chunk_size: The episodes computed at once; 0 means one on a CPU, and all elsewhere.
        loss: The loss of each example. Give another for regression.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.maml(model, optax.sgd(0.1))
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, episodes), episodes)
        >>> support, x = cljax.testing.toy_batch(1), episodes.query.x[0]
        >>> jax.jit(learner.predict)(key, state, x, support=support).outputs.shape
        (1, 6, 3)

    References:
        Finn et al., 2017, "Model-Agnostic Meta-Learning for Fast Adaptation of Deep Networks".
    """
    network = parts.Network(model, loss, transductive)
    inner = parts.InnerLoop(network, inner_rate, inner_steps, test_steps, first_order, remat)
    return parts.meta_learner(model, optimizer, inner.gradient, inner.predict, chunk_size)
