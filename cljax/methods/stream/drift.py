"""A mixture of small online experts, for rows whose meaning changes with time."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cljax import trees
from cljax.types import Array, Batch, Info, Key, Learner, Prediction, State, Tree, as_float

_LINEAR_RATES = (0.1, 0.3, 1, 3, 9)
_NETWORK_MEMORIES, _NETWORK_RATES = (128, 512), (0.3, 0.15)
_VOTE_MEMORIES = (10, 1000)
_EXPERTS = (
    *(f"linear, rate {rate}" for rate in _LINEAR_RATES),
    *(f"network, {rows} rows" for rows in _NETWORK_MEMORIES),
    *(f"neighbours, {rows} rows" for rows in _VOTE_MEMORIES),
)
_WINDOW, _HIDDEN, _REPLAYED = 512, 32, 8
_DECAY = 0.99
_UNITS_MEMORY, _CLIP = 1000, 4
_CALIBRATION_RATES = np.array([0.05, 0.2], "float32")
_CALIBRATION_RANGE = np.array([[-1, -7], [2, 0]], "float32")
_GOLDEN = np.uint32(2654435769)
"""2**32 over the golden ratio. Its multiples fill the range of a uint32 evenly."""
_SMALL = 1000


def drift(classes: int, *, standardize: Array | None = None) -> Learner:
    """Nine small experts that forget at different speeds, weighted by their recent errors.

    A row x is standardised by itself and about 1,000 rows before it, and clipped at 4. It is then
    read as z = (2, x) / |(2, x)|, so that no step depends on its width. Its label y is one-hot.
    Each expert e gives probabilities p_e:

    - Five logistic regressions softmax(z W) step by W += r z' (y - p_e), at rates r from 0.1 to 9.
    - Two networks softmax(relu(z U) V) of 32 units take a gradient step on each row and seven
      earlier ones, from among the last 128 or the last 512.
    - Two votes of the last 512 rows give row j the weight (1.001 - z . z_j)^-4 exp(-age_j / m),
      with memories m of 10 and 1,000 rows.

    They are mixed by exponential weights (Cesa-Bianchi and Lugosi, Prediction, Learning, and Games,
    2006), with losses that fade. The mixture q is then calibrated over the K classes so far::

        L_e <- 0.99 L_e + |p_e - y|^2
        q    = sum_e softmax(-L / 2)_e p_e
        p    = (1 - u) softmax(s log q) + u / K

    The sharpness s and the share u of noisy labels descend -log p[y] too.

    A batch is learnt one row after another, so its size changes nothing. Each step reports the
    experts' weights as "experts/NAME". They move to the quick experts when the stream changes. An
    input's novelty is 1 - z . z_j for the nearest of the last 512 rows, which the state holds, plus
    the most deviations that clipping took from any of its columns.

    Args:
        classes: How many there may be. One that no row has had takes no part.
        standardize: Booleans [D] for the inputs to standardise. By default, all are.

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
    read = partial(_read, True if standardize is None else standardize)

    def init(key: Key, batch: Batch) -> State:
        width, networks = 1 + batch.x[0].size, len(_NETWORK_MEMORIES)
        # Columns come first, so that a column draws the same weights however many follow it.
        hidden = jax.random.uniform(key, (width, networks, _HIDDEN), "float32", -0.9, 0.9)
        zeros = partial(jnp.zeros, dtype="float32")
        params = {
            "linear": zeros((len(_LINEAR_RATES), width, classes)),
            "hidden": hidden.swapaxes(0, 1),
            "head": zeros((networks, classes, _HIDDEN)),
            "calibration": jnp.float32([0, -3]),
        }
        extras = {
            "moments": zeros((3, width - 1)),
            "inputs": zeros((width, _WINDOW)),
            "labels": jnp.full(_WINDOW, -1, "int32"),
            "rows": jnp.uint32(0),
            "seen": jnp.zeros(classes, bool),
            "losses": zeros(len(_EXPERTS)),
        }
        return State(params=params, model_state={}, opt_state=(), extras=extras)

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        def one(state: State, row: Batch) -> tuple[State, Array]:
            new, logs = _learnt(state, *read(state, row.x), jnp.int32(row.y))
            return trees.where(row.mask, (new, logs), (state, 0))

        state, logs = jax.lax.scan(one, state, batch)
        losses = -jnp.take_along_axis(logs, batch.y[:, None], 1, mode="clip")
        info = {f"experts/{name}": w for name, w in zip(_EXPERTS, _weights(state), strict=True)}
        info["loss"] = losses.sum() / jnp.maximum(batch.mask.sum(), 1)
        return state, info | {"online_outputs": logs}

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        def one(row: Array) -> Array:
            mixture = _product(_weights(state), _opinions(state, read(state, row)[0]))
            return _calibrated(state.params["calibration"], mixture, state.extras["seen"])

        return Prediction(outputs=jax.vmap(one)(x)[None], weights=jnp.ones(1, "float32"))

    def novelty(state: State, x: Array) -> Array:
        def one(row: Array) -> Array:
            _, mean, variance = state.extras["moments"]
            deviations = jnp.abs(row.ravel() - mean) * jax.lax.rsqrt(variance + 1e-36)
            clipped = jnp.where(variance > 0, jnp.clip(deviations - _CLIP, 0, 100), 0).max()
            return clipped + 1 - _product(read(state, row)[0], state.extras["inputs"]).max()

        return jax.vmap(one)(x)

    return Learner(init=init, step=step, predict=predict, novelty=novelty)


def _read(marks: Array | bool, state: State, x: Array) -> tuple[Array, Array]:
    """A row's z, and each input's count, mean and variance once that row is among them."""
    marks = jnp.broadcast_to(marks, x.shape).ravel()
    x, (count, mean, variance) = as_float(x).astype("float32").ravel(), state.extras["moments"]
    # A wild value is drawn in, or it would leave its column's scale too wide.
    reach = jnp.where((count > 32) & (variance > 0), 10 * jnp.sqrt(variance), 1e18)
    offset = jnp.where(marks, jnp.clip(x - mean, -reach, reach), 0)
    count = jnp.minimum(count + marks, _UNITS_MEMORY)
    share = 1 / jnp.maximum(count, 1)
    mean, variance = mean + share * offset, (1 - share) * (variance + share * offset**2)
    standard = jnp.clip((1 - share) * offset * jax.lax.rsqrt(variance + 1e-36), -_CLIP, _CLIP)
    z = jnp.pad(jnp.where(marks, standard, x), (1, 0), constant_values=2)  # New columns come last.
    return z * jax.lax.rsqrt((z * z).sum()), jnp.stack([count, mean, variance])


def _product(left: Array, right: Array) -> Array:
    """A matrix product in full float32. A small one takes less time than a call to a library."""
    if right.size > _SMALL:
        return trees.exact_product(left, right)
    return (left[..., None] * jax.lax.broadcast_to_rank(right, left.ndim + 1)).sum(-2)


def _weights(state: State) -> Array:
    return jax.nn.softmax(-state.extras["losses"] / 2)


def _among(seen: Array, logits: Array) -> Array:
    """Probabilities [N, classes] that are 0 for the classes that no row has had."""
    return jnp.where(seen[None], jax.nn.softmax(jnp.where(seen[None], logits, -1e30)), 0)


def _network(z: Array, hidden: Array, head: Array) -> tuple[Array, Array]:
    units = jnp.maximum(_product(z, hidden), 0)
    return units, _product(units, head.T)


def _opinions(state: State, z: Array) -> Array:
    """Each expert's probabilities for one row [experts, classes]."""
    params, kept = state.params, state.extras
    linear = jax.vmap(partial(_product, z))(params["linear"])
    networks = jax.vmap(partial(_network, z))(params["hidden"], params["head"])[1]

    recency = np.exp(-np.arange(_WINDOW) / np.array(_VOTE_MEMORIES)[:, None], dtype="float32")
    nearness = (1.001 - _product(z, kept["inputs"])) ** -4
    labels = jax.nn.one_hot(kept["labels"], len(kept["seen"]), dtype="float32")
    votes = _product(recency * nearness[None], labels)
    neighbours = jnp.log1p(100 * votes / (votes.sum(1, keepdims=True) + 1e-30))
    return _among(kept["seen"], jnp.concatenate([linear, networks, neighbours]))


def _calibrated(calibration: Array, mixture: Array, seen: Array) -> Array:
    """Log-probabilities, given the log of the sharpness and the logit of the noise."""
    sharpness, noise = jnp.exp(calibration[0]), jax.nn.sigmoid(calibration[1])
    sharpened = jax.nn.softmax(sharpness * jnp.log(mixture + 1e-30))
    uniform = jnp.where(seen, 1 / jnp.maximum(seen.sum(dtype="float32"), 1), 1e-9)
    return jnp.log((1 - noise) * sharpened + noise * uniform)


def _learnt(state: State, z: Array, moments: Array, y: Array) -> tuple[State, Array]:
    """The state after one row, and the log-probabilities that were predicted for it."""
    params, kept = state.params, state.extras
    target = jax.nn.one_hot(y, len(kept["seen"]), dtype="float32")
    opinions = _opinions(state, z)
    errors = target[None] - opinions

    mixture = _product(_weights(state), opinions)
    logs, pull = jax.vjp(lambda c: _calibrated(c, mixture, kept["seen"]), params["calibration"])
    calibration = params["calibration"] + _CALIBRATION_RATES * pull(target)[0]

    kept = {
        "moments": moments,
        "inputs": jnp.concatenate([z[:, None], kept["inputs"][:, :-1]], axis=1),
        "labels": jnp.concatenate([y[None], kept["labels"][:-1]]),
        "rows": kept["rows"] + 1,
        "seen": kept["seen"] | (target > 0),
        "losses": _DECAY * kept["losses"] + (errors * errors).sum(1),
    }
    steps = np.array(_LINEAR_RATES, "float32")[:, None] * errors[: len(_LINEAR_RATES)]
    hidden, head = jax.vmap(partial(_rehearsed, kept))(
        params["hidden"], params["head"], jnp.uint32(_NETWORK_MEMORIES), jnp.float32(_NETWORK_RATES)
    )
    params = {
        "linear": params["linear"] + z[None, :, None] * steps[:, None],
        "hidden": hidden,
        "head": head,
        "calibration": jnp.clip(calibration, *_CALIBRATION_RANGE),
    }
    return replace(state, params=params, extras=kept), logs


def _rehearsed(kept: Tree, hidden: Array, head: Array, memory: Array, rate: Array) -> Tree:
    """A network after a step on the latest row, and on others spread evenly over its memory."""
    turns = np.arange(_REPLAYED, dtype="uint32")
    fractions = ((kept["rows"] * _REPLAYED + turns) * _GOLDEN) >> 16
    ages = jnp.where(turns > 0, (fractions * jnp.minimum(memory, kept["rows"])) >> 16, 0)
    z, y = kept["inputs"][:, ages].T, kept["labels"][ages]

    units, logits = _network(z, hidden, head)
    targets = jax.nn.one_hot(y, len(kept["seen"]), dtype="float32")
    errors = rate * (targets - _among(kept["seen"], logits)) / _REPLAYED
    blame = jnp.where(units > 0, _product(errors, head), 0)
    # The hidden layer's inputs are of unit length, so it takes a longer step.
    return hidden + 4 * _product(z.T, blame), head + _product(errors.T, units)
