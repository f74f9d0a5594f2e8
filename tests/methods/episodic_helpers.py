"""Two small domains that need different starting points, and an inner loop in NumPy."""

import functools

import numpy as np
import optax

import cljax
from cljax import data
from tests.helpers import gradients_of


def adapted(w, support, steps=2):
    for _ in range(steps):
        w = w - 0.1 * gradients_of(w, support).mean(0)
    return w


def clusters(name, informative):
    """Classes that differ in two of four coordinates; the others are loud noise."""
    rng, y = np.random.default_rng(informative), np.arange(60).repeat(12)
    x = 3 * rng.normal(size=(len(y), 4))
    x[:, informative] = 1.5 * rng.normal(size=(60, 2))[y] + 0.2 * rng.normal(size=(len(y), 2))
    return data.dataset(x, y, np.where(y < 45, "train", "test"), name=name)


A, B = clusters("a", [0, 1]), clusters("b", [2, 3])
SIZES = {"ways": 3, "shots": 4, "queries": 6, "test_queries": 6, "test_episodes": 40}


@functools.cache  # Each seed then reuses the programs.
def learner_of(factory, **options):
    return factory(cljax.networks.mlp(3, width=24), optax.adam(1e-2), **options)


def continual(factory, domains, seed=0, **options):
    learner = learner_of(factory, **options)
    return cljax.run(
        learner, data.episode_stream(domains, episodes=2400, seed=seed, **SIZES), seed=seed
    )
