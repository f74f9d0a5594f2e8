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

from cljax.parts.distillation import (
    absent_classes,
    balanced_distillation,
    next_teacher,
    predict_seen,
    seen_classes,
    teacher_outputs,
    with_classes_of,
    with_teacher,
)
from cljax.parts.exemplars import exemplar_learner, outputs_in_chunks, stored_examples
from cljax.parts.meta_learning import (
    InnerLoop,
    Network,
    feature_learner,
    is_real,
    log_scatter,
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
    mixture_of,
    weighted_means,
)
from cljax.parts.mixture_rules import (
    SupportFit,
    Surprise,
    Terms,
    beats_the_odds,
    bound_evidence,
    crp_prior,
    support_weighting,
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
    head_of,
    initial_state,
    joined,
    loss_and_gradient,
    mean_gradient,
    mean_loss,
    outputs_of,
    penalised,
    penalised_step,
    predict,
    train_on,
    update,
    with_extras,
    with_head,
    zero_outputs,
)
from cljax.vectors import unit_length

__all__ = [
    "Algorithm",
    "InnerLoop",
    "Network",
    "Optimizer",
    "Replay",
    "SupportFit",
    "Surprise",
    "Terms",
    "absent_classes",
    "balanced_distillation",
    "beats_the_odds",
    "body_of",
    "bound_evidence",
    "classes_in",
    "compete",
    "contend",
    "crp_prior",
    "descend",
    "examples_of",
    "exemplar_learner",
    "feature_learner",
    "flattened",
    "gated",
    "head_of",
    "initial_copies",
    "initial_state",
    "is_real",
    "joined",
    "learn_shares",
    "log_scatter",
    "loss_and_gradient",
    "mean_gradient",
    "mean_loss",
    "meta_gradient",
    "meta_learner",
    "mixture_of",
    "next_teacher",
    "offered",
    "only",
    "ordered_after",
    "outputs_in_chunks",
    "outputs_of",
    "penalised",
    "penalised_step",
    "pooled_loss",
    "predict",
    "predict_seen",
    "recall",
    "remember",
    "replay_learner",
    "required",
    "seen_classes",
    "stored_examples",
    "sum_episodes",
    "support_weighting",
    "teacher_outputs",
    "train_on",
    "unit_length",
    "update",
    "weighted_means",
    "with_classes_of",
    "with_extras",
    "with_head",
    "with_memory",
    "with_teacher",
    "zero_outputs",
]
