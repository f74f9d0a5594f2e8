"""Training from scratch, and on everything."""

from dataclasses import replace

import optax

from cljax import trees
from cljax.checks import ChunkSize, Positive, Speed, Steps, checked
from cljax.losses import cross_entropy
from cljax.methods.episodic.maml import maml
from cljax.types import Episode, Info, Key, Learner, Loss, Model, State


@checked
def tfs(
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
    """MAML, started afresh at each stage (Finn et al., 2019). The arguments are `maml`'s.

    On a cumulative stream this is TOE, which trains on everything so far. Both restart once a
    stage, as Zhang et al. describe them, and not once an episode.
    """
    base = maml(
        model,
        optimizer,
        inner_rate=inner_rate,
        inner_steps=inner_steps,
        test_steps=test_steps,
        first_order=first_order,
        transductive=transductive,
        remat=remat,
        chunk_size=chunk_size,
        loss=loss,
    )

    def begin_stage(key: Key, state: State, sample: Episode) -> tuple[State, Info]:
        return base.init(key, trees.take(sample, 0)), {}

    return replace(base, begin_stage=begin_stage)
