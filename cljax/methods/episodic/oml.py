"""Online-aware meta-learning."""

import jax
import jax.numpy as jnp

from cljax import parts
from cljax.checks import ChunkSize, Count, Positive, checked
from cljax.losses import cross_entropy
from cljax.trees import exact_product
from cljax.types import Array, Batch, Key, Learner, Model, State, Tree


@checked
def oml(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    inner_rate: Positive = 0.001,
    representation: Count = 2304,
    running_statistics: bool = True,
    chunk_size: ChunkSize = 0,
    ways: int | None = None,
) -> Learner:
    """OML: learns features on which a linear head can learn a stream without forgetting.

    The representation phi is a wide layer of ReLUs on the model's features. A head W starts at
    zero, and meets the support examples once each, in their order::

        W <- W - inner_rate * gradient of the cross-entropy of phi(x) W

    The network descends the queries' cross-entropy through all those steps. The paper keeps one
    head for all training classes, and adds a sample of other classes to the queries. Here each
    episode has a new head, and its earlier classes are those others.

    Args:
        inner_rate: The head's step size.
        representation: The units in that layer. In a wide one, classes can use different units,
            and so leave one another's weights alone.
        running_statistics: In tests, batch norm uses the statistics of training, so that no
            example's features depend on another's. Otherwise it uses the support set's.
        ways: The number of classes in a prediction, which is by default the width of the model's
            last layer. The state does not depend on it.

    Examples:
        >>> import cljax, jax, optax
        >>> model, episodes = cljax.networks.mlp(3, depth=1), cljax.testing.toy_episodes()
        >>> learner = cljax.oml(model, optax.sgd(0.1))
        >>> key = jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, episodes), episodes)
        >>> info["loss"].shape
        ()

    References:
        Javed and White, 2019, "Meta-Learning Representations for Continual Learning".
    """

    def init_layer(key: Key, size: int) -> Tree:
        kernel = jax.random.normal(key, (size, representation)) / size**0.5
        return {"kernel": kernel, "bias": jnp.zeros(representation)}

    def learn(head: Array, example: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, y, is_real = example
        error = jax.nn.softmax(exact_product(x, head)) - jax.nn.one_hot(y, head.shape[1])
        return head - inner_rate * is_real * jnp.outer(x, error), None

    def classify(key: Key, state: State, support: Batch, features: Tree, training: bool) -> Array:
        kernel, bias = state.params["own"]["kernel"], state.params["own"]["bias"][None]
        known, asked = (jax.nn.relu(exact_product(x, kernel) + bias) for x in features)
        width = parts.zero_outputs(model, state, support.x).shape[1]
        head = jnp.zeros((representation, width if training else ways or width))
        head, _ = jax.lax.scan(learn, head, (known, support.y, support.mask))
        return exact_product(asked, head)

    model = parts.with_own_weights(model, init_layer)
    body = parts.Network(parts.body_of(model, "oml"), cross_entropy, transductive=False)
    return parts.feature_learner(model, optimizer, body, classify, chunk_size, running_statistics)
