"""From a learner's predictions to probabilities, uncertainties and novelty, input by input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy

from cljax.types import Array, Batch, Info, Key, Learner, Prediction, Stage, State, record

_SIZES = (1, 16, 256)
"""Inputs are padded to one of these, so that any number of them needs only three programs."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What a model says of N inputs.

    Attributes:
        values: The likeliest class's name [N], or a regression's mean [N, T]. With several labels
            an example, a list of the names whose probability is above a half [N].
        probabilities: Over the model's `class_names` [N, classes]. None for a regression.
        entropy: Of those, in nats: the whole uncertainty [N]. None for a regression.
        disagreement: The part that comes from a mixture's components differing [N]. It is the
            mutual information, or a regression's variance between components.
        weights: The components' weights [C].
        novelty: How unlike every known class each input is [N]; higher is stranger. It is
            `cljax.novelty` for a closed-form learner, and otherwise the energy, -logsumexp of the
            logits (Liu et al., 2020). None for a regression.
    """

    values: np.ndarray
    probabilities: np.ndarray | None
    entropy: np.ndarray | None
    disagreement: np.ndarray
    weights: np.ndarray
    novelty: np.ndarray | None = None


@record
class Answerer:
    """All that a model's predictions need. It is a tree, so equal shapes share one program.

    Attributes:
        recipe: A `jax.tree_util.Partial` that builds the learner from a `Stage`.
        known: Whether each of the first outputs stands for a class. A regression has None.
        several: Whether each class is present or absent on its own.
        apart: Whether an episodic learner must be given its queries one by one.
    """

    recipe: Callable[[Stage], Learner]
    state: State
    support: Batch | None
    known: Any
    several: bool = field(default=False, metadata={"static": True})
    apart: bool = field(default=False, metadata={"static": True})

    def __call__(self, x: Array, *, in_numpy: bool = False, whole: bool = True) -> Info:
        """The fields of an `Answer`, each with a row for each input, or just its probabilities."""
        xp, special = (np, scipy.special) if in_numpy else (jnp, jax.scipy.special)
        learner = self.recipe(Stage(index=0, start=0, steps=1, step=0))
        learner = _one_by_one(learner) if self.apart else learner
        key: Any = None if in_numpy else jax.random.key(0)
        prediction = learner.predict(key, self.state, x, support=self.support)
        outputs, weights = prediction.outputs.astype(np.float32), prediction.weights
        found = {"weights": xp.broadcast_to(weights, (x.shape[0], len(weights)))}

        def mixed(values: Array) -> Array:
            return (weights.reshape(-1, *[1] * (values.ndim - 1)) * values).sum(0)

        if self.known is None:
            spread = mixed(xp.square(outputs - mixed(outputs)[None])).mean(1)
            return found | {"values": mixed(outputs), "disagreement": spread}
        logits = xp.where(self.known[None, None], outputs[..., : len(self.known)], -np.inf)
        each = special.expit(logits) if self.several else special.softmax(logits, axis=2)
        if not whole:
            return {"probabilities": mixed(each)}
        entropy = special.entr(mixed(each)).sum(1)
        between = xp.maximum(entropy - mixed(special.entr(each).sum(2)), 0)
        if self.several:
            entropy += special.entr(1 - mixed(each)).sum(1)
        if learner.novelty:
            found["novelty"] = learner.novelty(self.state, x)
        else:
            found["novelty"] = -mixed(special.logsumexp(logits, axis=2))
        return found | {
            "probabilities": mixed(each),
            "entropy": entropy,
            "disagreement": between if len(weights) > 1 else xp.zeros_like(between),
        }


compiled = jax.jit(Answerer.__call__, static_argnames="whole")


def in_batches(function: Callable[[np.ndarray], Info], x: np.ndarray) -> dict[str, np.ndarray]:
    """A function that treats rows apart, over any number of them."""
    if len(x) > (most := _SIZES[-1]):
        parts = [in_batches(function, x[start : start + most]) for start in range(0, len(x), most)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    size = next(size for size in _SIZES if size >= len(x))
    found = function(x if size == len(x) else x[np.arange(size) % len(x)])
    return {name: np.array(values)[: len(x)] for name, values in found.items()}


def answer_of(found: dict[str, Any], class_names: Sequence[str], several: bool) -> Answer:
    fields = {name: np.asarray(values) for name, values in found.items()}
    if class_names:
        fields["probabilities"] = fields["probabilities"][:, : len(class_names)]
        fields["values"] = chosen(np.array(class_names), fields["probabilities"], several)
    empty: dict[str, Any] = {"probabilities": None, "entropy": None}
    return Answer(**empty | fields | {"weights": fields["weights"][0]})


def chosen(labels: np.ndarray, probabilities: np.ndarray, several: bool) -> np.ndarray:
    """Each row's likeliest label, or a list of those that are likelier than not [N]."""
    if not several:
        return labels[probabilities.argmax(1)]
    lists = (labels[row > 0.5].tolist() for row in probabilities)
    return np.fromiter(lists, object, len(probabilities))


def _one_by_one(learner: Learner) -> Learner:
    """An episodic learner that meets each query in the company of the support set alone.

    Its answer then cannot depend on other queries, even if it normalises by their statistics.
    """

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        assert support is not None

        def one(row: Array) -> tuple[Array, Array]:
            together = jnp.concatenate([support.x, row[None]])
            found = learner.predict(key, state, together, support=support)
            return found.outputs[:, -1], found.weights

        outputs, weights = jax.vmap(one, out_axes=(1, 0))(x)
        return Prediction(outputs=outputs, weights=weights[0])

    return replace(learner, predict=predict)
