"""The parts that the bundled methods are built from, for methods of your own.

Examples:
    Replay in which old examples count twice:

    >>> import jax, optax, cljax
    >>> def objective(state, batch, replay, new, old):
    ...     loss = cljax.losses.cross_entropy
    ...     return mean_loss(loss, new, batch) + 2 * mean_loss(loss, old, replay)
    >>> learner = replay_learner(cljax.networks.mlp(3), optax.sgd(0.1), objective, 500, 64)
    >>> learner.init(jax.random.key(0), cljax.testing.toy_batch()).memory.capacity
    500
"""

from cljax.parts.meta_learning import (
    InnerLoop,
    Network,
    feature_learner,
    is_real,
    meta_gradient,
    meta_learner,
    only,
    required,
    sum_episodes,
)
from cljax.parts.mixing import (
    compete,
    contend,
    gated,
    initial_copies,
    learn_shares,
    log_scatter,
    mixture_of,
    weighted_means,
)
from cljax.parts.replay import (
    Replay,
    examples_of,
    offered,
    ordered_after,
    pooled_loss,
    recall,
    remember,
    replay_learner,
    with_memory,
)
from cljax.parts.steps import (
    Algorithm,
    Optimizer,
    body_of,
    classes_in,
    descend,
    flattened,
    initial_state,
    joined,
    loss_and_gradient,
    mean_loss,
    outputs_of,
    penalised,
    predict,
    train_on,
    update,
    zero_outputs,
)

__all__ = [
    "Algorithm",
    "InnerLoop",
    "Network",
    "Optimizer",
    "Replay",
    "body_of",
    "classes_in",
    "compete",
    "contend",
    "descend",
    "examples_of",
    "feature_learner",
    "flattened",
    "gated",
    "initial_copies",
    "initial_state",
    "is_real",
    "joined",
    "learn_shares",
    "log_scatter",
    "loss_and_gradient",
    "mean_loss",
    "meta_gradient",
    "meta_learner",
    "mixture_of",
    "offered",
    "only",
    "ordered_after",
    "outputs_of",
    "penalised",
    "pooled_loss",
    "predict",
    "recall",
    "remember",
    "replay_learner",
    "required",
    "sum_episodes",
    "train_on",
    "update",
    "weighted_means",
    "with_memory",
    "zero_outputs",
]
