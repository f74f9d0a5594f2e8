"""What a training episode costs `routed` as components open.

python -m benchmarks.routing
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

import cljax
from benchmarks import common
from benchmarks.common import KEY

_STEPS = 3


def main() -> None:
    model, data, works = cljax.networks.conv4(5, width=32), common.episodes(), {}

    for capacity, opened in ((6, 1), (6, 4), (24, 24)):
        learner = cljax.routed(model, optax.adam(3e-3), components=capacity)
        state = jax.jit(learner.init)(KEY, data)
        state = replace(state, extras=replace(state.extras, opened=jnp.int32(opened)))
        works[capacity, opened] = common.Repeated(
            lambda *given, step=learner.step: step(*given)[0], state, data, _STEPS
        )
    rows = [
        common.shown(
            method="`routed`",
            components_open=f"{opened} of {capacity}",
            milliseconds_an_episode=round(1e3 * seconds / _STEPS / 4, 1),
        )
        for (capacity, opened), seconds in common.interleaved(works).items()
    ]
    common.save("routing", rows)


if __name__ == "__main__":
    main()
