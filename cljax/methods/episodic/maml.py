"""Model-agnostic meta-learning, trained on through every stage."""

import optax

from cljax.checks import ChunkSize, Positive, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.methods.common import descend
from cljax.methods.episodic import parts
from cljax.methods.episodic.point import InnerLoop
from cljax.types import Episode, Info, Key, Learner, Loss, Model, State


@checked
def maml(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 1,
    test_steps: Steps = 3,
    first_order: bool = False,
    transductive: bool = True,
    remat: Speed = False,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Descends the query loss after a few steps on the support set (Finn et al., 2017).

    Args:
        inner_rate: The inner loop's step size.
        inner_steps: The inner loop's steps in training.
        test_steps: Its steps in testing.
        first_order: Leave second derivatives out of the meta-gradient.
        transductive: Normalise queries by their own statistics, not the support set's.
        remat: Save memory by recomputing each inner step in the backward pass.
        chunk_size: The episodes computed at once; 0 means one on a CPU, and all elsewhere.
    """
    inner = InnerLoop(
        network=parts.Network(model, loss, transductive, stochastic=True),
        rate=inner_rate,
        steps=inner_steps,
        test_steps=test_steps,
        first_order=first_order,
        remat=remat,
    )

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        value, gradient = inner.meta_gradient(
            key, state.params, state.model_state, episodes, chunk_size
        )
        return descend(optimizer, state, gradient), {"loss": value}

    return Learner(init=parts.starter(model, optimizer), step=step, predict=inner.predict)
