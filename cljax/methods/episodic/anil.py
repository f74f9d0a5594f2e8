"""Almost no inner loop."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import optax

from cljax.adaptation import adapt
from cljax.checks import ChunkSize, InputError, Positive, Steps, checked
from cljax.losses import cross_entropy
from cljax.methods.episodic import parts
from cljax.methods.episodic.features import body_of, learner_from
from cljax.types import Array, Batch, Key, Learner, Loss, Model, Tree


@checked
def anil(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """MAML whose inner loop adapts the last layer alone (Raghu et al., 2020).

    The features are computed once an episode, so that layer must be dense: a "kernel", and
    perhaps a "bias", at `model.head`. The arguments are `maml`'s.
    """
    training = parts.Network(body_of(model, "anil"), loss, transductive, stochastic=True)

    def head_loss(key: Key, head: Tree, features: Batch) -> Array:
        return training.mean_loss(_dense(head, features.x), features)

    def outputs(network: parts.Network, steps: int, key: Key, params: Tree, *data: Tree) -> Array:
        known, asked = network.both_outputs(key, params, *data)
        features = replace(data[1], x=known)
        head, _ = adapt(
            key,
            head_loss,
            _head(model, params),
            features,
            rate=inner_rate,
            steps=steps,
            first_order=first_order,
        )
        return _dense(head, asked)

    return learner_from(
        model,
        optimizer,
        loss,
        chunk_size,
        training=partial(outputs, training, inner_steps),
        testing=partial(outputs, replace(training, stochastic=False), test_steps),
    )


def _head(model: Model, params: Tree) -> Tree:
    for name in model.head or ():
        params = params[name]
    if not (isinstance(params, Mapping) and {"kernel"} <= set(params) <= {"kernel", "bias"}):
        raise InputError(f"anil needs a dense last layer, and the one at {model.head} is not")
    return params


def _dense(head: Tree, x: Array) -> Array:
    return x @ head["kernel"] + (head["bias"][None] if "bias" in head else 0)
