"""What a training episode costs `routed` as components open, beside `vcbml`.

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

    def add(method: str, capacity: int, opened: int) -> None:
        options = {"model_inputs": False} if method == "vcbml" else {}  # Every component adapts.
        learner = getattr(cljax, method)(model, optax.adam(3e-3), components=capacity, **options)
        state = jax.jit(learner.init)(KEY, data)
        if method == "routed":
            extras = replace(state.extras, opened=jnp.int32(opened))
        else:  # As after a change: the newest component has the counts, and so the episodes.
            recent = 1000 * jax.nn.one_hot(opened - 1, capacity)
            extras = replace(state.extras, is_open=jnp.arange(capacity) < opened, recent=recent)
        state = replace(state, extras=extras)
        works[method, capacity, opened] = common.Repeated(
            lambda *given: learner.step(*given)[0], state, data, _STEPS
        )

    for case in (
        ("routed", 6, 1),
        ("routed", 6, 4),
        ("routed", 24, 24),
        ("vcbml", 6, 1),
        ("vcbml", 6, 3),
    ):
        add(*case)
    rows = [
        common.shown(
            method=f"`{method}`",
            components_open=f"{opened} of {capacity}",
            milliseconds_an_episode=round(1e3 * seconds / _STEPS / 4, 1),
        )
        for (method, capacity, opened), seconds in common.interleaved(works).items()
    ]
    common.save("routing", rows)


if __name__ == "__main__":
    main()
