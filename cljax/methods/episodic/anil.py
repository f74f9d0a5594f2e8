"""Almost no inner loop."""

from dataclasses import replace
from functools import partial

from cljax import parts
from cljax.adaptation import adapt
from cljax.checks import ChunkSize, Positive, Steps, checked
from cljax.losses import cross_entropy
from cljax.trees import exact_product
from cljax.types import Array, Batch, Key, Learner, Loss, Model, State, Tree


@checked
def anil(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 10,
    test_steps: Steps = 20,
    first_order: bool = False,
    transductive: bool = True,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """ANIL: `maml` whose inner loop adapts the last layer alone.

    With phi the model's features and h its last layer::

        h <- h - inner_rate * gradient of loss(h(phi(x)), y) on the support set
        L = mean over episodes of the queries' loss under the adapted h

    The features are computed once an episode, so that layer must be dense: a "kernel", and
    perhaps a "bias", at `model.head`. Its steps cost little, and a last layer that starts at zero
    needs many, so it takes more by default than `maml`, whose arguments it has.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.anil(model, optax.sgd(0.1), inner_rate=0.5)
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, episodes), episodes)
        >>> info["loss"].shape
        ()

    References:
        Raghu et al., 2020, "Rapid Learning or Feature Reuse? Towards Understanding the
        Effectiveness of MAML".
    """

    def head_loss(key: Key, head: Tree, features: Batch) -> Array:
        return parts.mean_loss(loss, _dense(head, features.x), features)

    def classify(key: Key, state: State, support: Batch, features: Tree, training: bool) -> Array:
        steps = inner_steps if training else test_steps
        loop = partial(adapt, rate=inner_rate, steps=steps, first_order=first_order)
        head, _ = loop(
            key,
            head_loss,
            parts.head_of(model, state.params, "anil"),
            replace(support, x=features[0]),
        )
        return _dense(head, features[1])

    body = parts.Network(parts.body_of(model, "anil"), loss, transductive)
    return parts.feature_learner(model, optimizer, body, classify, chunk_size)


def _dense(head: Tree, x: Array) -> Array:
    return exact_product(x, head["kernel"]) + (head["bias"][None] if "bias" in head else 0)
