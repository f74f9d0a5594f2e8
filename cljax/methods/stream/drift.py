"""A mixture of small online experts, for rows whose meaning changes with time."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cljax import trees
from cljax.types import Array, Batch, Info, Key, Learner, Prediction, State, Tree, as_float

_LINEAR_RATES = (0.1, 0.3, 1, 3, 10)
_NETWORK_MEMORIES = (512, 48)
_VOTE_MEMORIES, _VOTE_POWERS = (1000, 60, 10), (5, 5, 2)
EXPERTS = (
    *(f"linear, rate {rate}" for rate in _LINEAR_RATES),
    *(f"network, {rows} rows" for rows in _NETWORK_MEMORIES),
    *(f"neighbours, {rows} rows" for rows in _VOTE_MEMORIES),
)
_WINDOW, _HIDDEN, _REPLAYED = 512, 32, 8
_HIDDEN_RATE, _HEAD_RATE = 1.2, 0.3
_DECAY = 0.99
_SMALL = 4096
_CALIBRATION_RATES = np.float32([0.02, 0.1])
_CALIBRATION_RANGE = np.float32([-1, -7]), np.float32([2, 0])
_GOLDEN = np.uint32(2654435769)
"""2**32 over the golden ratio. Its multiples fill the range of a uint32 evenly."""
_UNSEEN = -20.0
"""The logit of a class that no row has had. Some other class always has a logit of 0 or more."""


def drift(classes: int) -> Learner:
    """Ten small experts that forget at different speeds, weighted by their recent errors.

    A row x, in standard units, is read as z = (2, x) / |(2, x)|, so no step depends on its width
    or its size. Its label y is one-hot. Each expert e gives probabilities p_e:

    - Five logistic regressions softmax(z W) step by W += r z' (y - p_e), at rates r from 0.1 to 10.
    - Two networks softmax(relu(z U) V) of 32 units take a gradient step on each row and seven
      earlier ones, from among the last 512 or the last 48.
    - Three votes of the last 512 rows give row j the weight (1.001 - z . z_j)^-k exp(-age_j / m).
      Their memories m are 1,000, 60 and 10 rows, and their powers k are 5, 5 and 2.

    They are mixed by the exponential weights of Cesa-Bianchi and Lugosi (Prediction, Learning, and
    Games, 2006), with losses that fade. The mixture q is then calibrated over the K classes so far::

        L_e <- 0.99 L_e + |p_e - y|^2
        q    = sum_e softmax(-L / 2)_e p_e
        p    = (1 - u) softmax(s log q) + u / K

    The sharpness s (Guo et al., 2017) and the share u of noisy labels descend -log p[y] too.

    A batch is learnt one row after another, so its size changes nothing. Each step reports the
    experts' weights as "experts/NAME". They move to the quick experts when the stream changes.

    Args:
        classes: How many there may be. One that no row has had takes no part.

    Examples:
        >>> import cljax
        >>> x = np.random.default_rng(0).normal(size=(600, 1))
        >>> y = (x[:, 0] > 0) ^ (np.arange(600) >= 500)  # The rule reverses at row 500.
        >>> rows = Batch(x=np.float32(x), y=np.int32(y), mask=np.ones(600, bool))
        >>> learner, key = cljax.drift(2), jax.random.key(0)
        >>> state, info = jax.jit(learner.step)(key, learner.init(key, rows), rows)
        >>> learner.predict(key, state, jnp.array([[-1.0], [1.0]])).probabilities().argmax(1)
        Array([1, 0], dtype=int32)
    """

    def init(key: Key, batch: Batch) -> State:
        width, networks = _directions(batch.x).shape[1], len(_NETWORK_MEMORIES)
        # Columns come first, so that a column draws the same weights however many follow it.
        hidden = jax.random.uniform(key, (width, networks, _HIDDEN), "float32", -0.9, 0.9)
        zeros = partial(jnp.zeros, dtype="float32")
        params = {
            "linear": zeros((len(_LINEAR_RATES), width, classes)),
            "hidden": hidden.swapaxes(0, 1),
            "head": zeros((networks, _HIDDEN, classes)),
            "calibration": jnp.float32([0, -3]),
        }
        extras = {
            "inputs": zeros((width, _WINDOW)),
            "labels": jnp.full(_WINDOW, -1, "int32"),
            "rows": jnp.uint32(0),
            "seen": jnp.zeros(classes, bool),
            "losses": zeros(len(EXPERTS)),
        }
        return State(params=params, model_state={}, opt_state=(), extras=extras)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        def one(state: State, row: Batch) -> tuple[State, Array]:
            new, loss = _learnt(state, row.x, row.y)
            return trees.where(row.mask, new, state), jnp.where(row.mask, loss, 0)

        rows = Batch(x=_directions(batch.x), y=jnp.int32(batch.y), mask=batch.mask)
        state, losses = jax.lax.scan(one, state, rows)
        info = {f"experts/{name}": w for name, w in zip(EXPERTS, _weights(state), strict=True)}
        return state, info | {"loss": losses.sum() / jnp.maximum(batch.mask.sum(), 1)}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        def one(z: Array) -> Array:
            mixture = _product(_weights(state), _opinions(state, z))
            return _calibrated(state.params["calibration"], mixture, state.extras["seen"])

        logs = jax.vmap(one)(_directions(x))
        return Prediction(outputs=logs[None], weights=jnp.ones(1, "float32"))

    return Learner(init=init, step=step, predict=predict)


def _directions(x: Array) -> Array:
    """Rows of unit length [N, 1 + D]. The constant comes first, since new columns come last."""
    x = as_float(x).astype("float32").reshape(x.shape[0], -1)
    x = jnp.pad(x, [(0, 0), (1, 0)], constant_values=2)
    return x * jax.lax.rsqrt((x * x).sum(1, keepdims=True))


def _product(left: Array, right: Array) -> Array:
    """A matrix product in full float32. A small one takes less time than a call to a library."""
    if right.size > _SMALL:
        return trees.exact_product(left, right)
    return (left[..., None] * jax.lax.broadcast_to_rank(right, left.ndim + 1)).sum(-2)


def _weights(state: State) -> Array:
    return jax.nn.softmax(-state.extras["losses"] / 2)


def _among(seen: Array, logits: Array) -> Array:
    return jax.nn.softmax(jnp.where(seen[None], logits, _UNSEEN))


def _opinions(state: State, z: Array) -> Array:
    """Each expert's probabilities for one row [experts, classes]."""
    params, kept = state.params, state.extras
    linear = jax.vmap(partial(_product, z))(params["linear"])
    networks = jax.vmap(partial(_network, z))(params["hidden"], params["head"])[1]

    distances = jnp.log(1.001 - _product(z, kept["inputs"]))
    ages = (kept["rows"] - 1 - jnp.arange(_WINDOW, dtype="uint32")) % _WINDOW
    labels = jax.nn.one_hot(kept["labels"], len(kept["seen"]), dtype="float32")

    def vote(memory: Array, power: Array) -> Array:
        votes = _product(jnp.exp(-power * distances - ages / memory), labels)
        return jnp.log1p(100 * votes / (votes.sum() + 1e-30))

    votes = jax.vmap(vote)(np.float32(_VOTE_MEMORIES), np.float32(_VOTE_POWERS))
    return _among(kept["seen"], jnp.concatenate([linear, networks, votes]))


def _network(z: Array, hidden: Array, head: Array) -> tuple[Array, Array]:
    units = jnp.maximum(_product(z, hidden), 0)
    return units, _product(units, head)


def _calibrated(calibration: Array, mixture: Array, seen: Array) -> Array:
    """Log-probabilities. `calibration` holds the log of the sharpness and the logit of the noise."""
    sharpness, noise = jnp.exp(calibration[0]), jax.nn.sigmoid(calibration[1])
    sharpened = jax.nn.softmax(sharpness * jnp.log(jnp.where(seen, mixture, 0) + 1e-30))
    uniform = jnp.where(seen, 1 / jnp.maximum(seen.sum(dtype="float32"), 1), 1e-9)
    return jnp.log((1 - noise) * sharpened + noise * uniform)


def _learnt(state: State, z: Array, y: Array) -> tuple[State, Array]:
    """The state after one row, and the loss of what was predicted for it."""
    params, kept = state.params, state.extras
    target = jax.nn.one_hot(y, len(kept["seen"]), dtype="float32")
    seen = kept["seen"] | (target > 0)
    opinions = _opinions(replace(state, extras=kept | {"seen": seen}), z)
    errors = target[None] - opinions

    mixture = _product(_weights(state), opinions)
    loss, gradient = jax.value_and_grad(lambda c: -_calibrated(c, mixture, seen)[y])(
        params["calibration"]
    )
    calibration = params["calibration"] - _CALIBRATION_RATES * gradient

    place = kept["rows"] % _WINDOW
    kept = {
        "inputs": kept["inputs"].at[:, place].set(z),
        "labels": kept["labels"].at[place].set(y),
        "rows": kept["rows"] + 1,
        "seen": seen,
        "losses": _DECAY * kept["losses"] + (errors * errors).sum(1),
    }
    steps = np.float32(_LINEAR_RATES)[:, None] * errors[: len(_LINEAR_RATES)]
    hidden, head = jax.vmap(partial(_rehearsed, kept))(
        params["hidden"], params["head"], np.uint32(_NETWORK_MEMORIES)
    )
    params = {
        "linear": params["linear"] + z[None, :, None] * steps[:, None],
        "hidden": hidden,
        "head": head,
        "calibration": jnp.clip(calibration, *_CALIBRATION_RANGE),
    }
    return replace(state, params=params, extras=kept), loss


def _rehearsed(kept: Tree, hidden: Array, head: Array, memory: Array) -> tuple[Array, Array]:
    """A network after a step on the latest row, and on others spread evenly over its memory."""
    turns = np.arange(_REPLAYED, dtype="uint32")
    fractions = ((kept["rows"] * _REPLAYED + turns) * _GOLDEN) >> 16
    ages = jnp.where(turns > 0, (fractions * jnp.minimum(memory, kept["rows"])) >> 16, 0)
    places = (kept["rows"] - 1 - ages) % _WINDOW
    z, y = kept["inputs"][:, places].T, kept["labels"][places]

    units, logits = _network(z, hidden, head)
    targets = jax.nn.one_hot(y, len(kept["seen"]), dtype="float32")
    errors = (targets - _among(kept["seen"], logits)) / _REPLAYED
    blame = jnp.where(units > 0, _product(errors, head.T), 0)
    return (
        hidden + _HIDDEN_RATE * _product(z.T, blame),
        head + _HEAD_RATE * _product(units.T, errors),
    )
