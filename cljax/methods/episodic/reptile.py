"""Reptile."""

import optax

from cljax import trees
from cljax.checks import ChunkSize, Positive, Steps, checked
from cljax.losses import cross_entropy
from cljax.methods.common import descend
from cljax.methods.episodic import parts
from cljax.methods.episodic.point import InnerLoop
from cljax.types import Episode, Info, Key, Learner, Loss, Model, State, Tree


@checked
def reptile(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    inner_rate: Positive = 0.1,
    inner_steps: Steps = 3,
    test_steps: Steps = 3,
    transductive: bool = True,
    chunk_size: ChunkSize = 0,
    loss: Loss = cross_entropy,
) -> Learner:
    """Moves the starting point towards each episode's adapted weights (Nichol et al., 2018).

    The optimiser takes the displacement as its gradient, so `optax.sgd` is the paper's rule. Each
    inner step is plain gradient descent on the whole episode, support and queries together, where
    the paper has Adam on mini-batches. With one step it is joint training, which learns nothing
    from random labels. The arguments are `maml`'s.
    """
    inner = InnerLoop(
        network=parts.Network(model, loss, transductive, stochastic=True),
        rate=inner_rate,
        steps=inner_steps,
        test_steps=test_steps,
        first_order=True,
    )

    def step(key: Key, state: State, episodes: Episode) -> tuple[State, Info]:
        def one(key: Key, episode: Episode) -> Tree:
            examples = trees.concatenate(episode.support, episode.query)
            adapted, path = inner.adapt(key, state.params, state.model_state, examples)
            return path[-1], optax.tree.sub(state.params, adapted)

        value, gradient = parts.mean_episodes(key, one, episodes, chunk_size)
        return descend(optimizer, state, gradient), {"loss": value}

    return Learner(init=parts.starter(model, optimizer), step=step, predict=inner.predict)
