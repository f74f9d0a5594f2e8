"""Small models and data, and oracles that share no code with the package."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

import cljax
from cljax.experiment import cli
from cljax.io.checkpoints import Checkpoints
from cljax.methods.registry import METHODS

KEY = jax.random.key(0)
DISTINCT = [name for name in METHODS if name not in ("joint", "toe", "vcbml-nor", "acil")]
"""The others are `sgd`, `tfs`, `vcbml` and `ranpac`, on other data or with another float."""
ROOT = Path(__file__).parent.parent


class Small(nn.Module):
    """A network with every feature that a method must cope with."""

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(6, use_bias=False)(x.reshape(len(x), -1))
        x = nn.Dropout(0.1)(nn.tanh(nn.BatchNorm()(x)))
        return nn.Dense(3, name="head")(x)


SMALL = cljax.networks.from_linen(Small(), head=("head",))
LINEAR = cljax.Model(
    init=lambda key, x: (0.5 * jax.random.normal(key, (x.shape[1], 3)), {}),
    apply=lambda key, w, state, x, *, mode, mask=None: (x @ w, state),
    features=lambda key, w, state, x, *, mode, mask=None: (x, state),
)


def batch(seed, size=8, real=None, lead=()):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, (*lead, size))
    x = rng.normal(size=(*lead, size, 4)) + 2 * np.eye(4)[y]
    mask = np.broadcast_to(np.arange(size) < (size if real is None else real), y.shape)
    return cljax.Batch(x=jnp.float32(x), y=jnp.int32(y), mask=jnp.asarray(mask))


def episodes(seed, count=2, lead=()):
    lead = (*lead, count)
    return cljax.Episode(support=batch(seed, 6, lead=lead), query=batch(seed + 999, 6, lead=lead))


def stacked(*trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def losses_of(w, data):
    """A linear model's cross-entropy on each example."""
    logs = scipy.special.log_softmax(np.float64(data.x) @ np.float64(w), axis=1)
    return -logs[np.arange(len(logs)), np.asarray(data.y)]


def gradients_of(w, data):
    """Their gradients, in closed form."""
    x = np.float64(data.x)
    errors = scipy.special.softmax(x @ np.float64(w), axis=1) - np.eye(3)[np.asarray(data.y)]
    return x[:, :, None] * errors[:, None, :]


def numerical_gradient(function, point, step=1e-5):
    point = np.array(point, np.float64)
    moves = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [(function(point + move) - function(point - move)) / (2 * step) for move in moves]
    return np.reshape(slopes, point.shape)


def toy_images(classes=4, train=12, test=5, side=6, name="toy", seed=0):
    rng = np.random.default_rng(seed)
    y = np.tile(np.arange(classes), train + test)
    x = rng.integers(1, 256, (len(y), side, side, 1), np.uint8)
    split = np.repeat(["train", "test"], [classes * train, classes * test])
    return cljax.data.dataset(x, y, split, name=name)


@functools.cache
def fixed_data(name, *options):
    """Data that no library's version can change."""
    x = (np.arange(40 * 9) ** 2 % 251).astype(np.uint8).reshape(40, 3, 3, 1)
    return cljax.data.dataset(x, np.arange(40) % 4, ["train"] * 32 + ["test"] * 8, name=name)


def train(out, *flags, devices=1):
    """Runs the command in this process, and returns its exit status."""
    return cli.main([*map(str, flags), "--out", str(out), "--devices", str(devices)])


def start(*arguments, devices=1, module="cljax.train", optimised=False, **options):
    """Starts the command as a process of its own; if `optimised`, with XLA's usual settings."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    env |= {"XLA_FLAGS": ""} if optimised else {}
    command = [sys.executable, *(["-m", module] if module else []), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=env, **pipes, **options)


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def results(out):
    """A run's results, without the timings."""
    found = json.loads((Path(out) / "results.json").read_text("utf-8"))
    return {key: value for key, value in found.items() if key not in ("seconds", "devices")}


def saved(out, run="seed-0"):
    """A run's newest record and arrays."""
    notes, arrays = Checkpoints(Path(out) / "checkpoints", print).newest(run)
    return notes["record"], arrays
