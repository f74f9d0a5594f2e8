import traceback
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import cljax
from cljax import data
from tests.engine.test_loop import FIVE, counter


def with_nan(at_step=None, in_hook=False):
    """Divides 0 by 0 into its extras. The loss shows it only two steps later."""
    base = counter()

    def init(key, batch):
        extras = {"best": jnp.inf * jnp.ones(()), "ratio": jnp.zeros(()), "late": jnp.zeros(2)}
        return replace(base.init(key, batch), extras=extras)

    def step(key, state, batch):
        state, kept = base.step(key, state, batch)[0], state.extras
        gap = (state.params["steps"] - (at_step or -1)).astype(float)
        ratio = gap / gap + kept["ratio"]
        late = jnp.array([kept["ratio"], kept["late"][0]])
        return replace(state, extras=kept | {"ratio": ratio, "late": late}), {"loss": late[1]}

    def end_stage(key, state, sample):
        return replace(state, extras=state.extras | {"ratio": jnp.nan * jnp.ones(())}), {}

    return replace(base, init=init, step=step, end_stage=end_stage if in_hook else base.end_stage)


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (
            with_nan(1),
            "step 3 of stage 1; extras.ratio was first not finite after step 1 of stage 1",
        ),
        (with_nan(599), "step 1 of stage 3; extras.ratio was .* after step 299 of stage 2"),
        (with_nan(in_hook=True), "step 2 of stage 2; extras.ratio .* the closing hook of stage 1"),
    ],
)
def test_a_nan_names_its_first_step_and_array(learner, message):
    with pytest.raises(cljax.NonFiniteLoss, match=message):
        cljax.run(learner, data.batch_stream([FIVE] * 3, batch_size=1, epochs=60))


def test_debug_nans_shows_the_users_line():
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        cljax.run(with_nan(2), data.batch_stream([FIVE], batch_size=1))
    lines = [frame.line for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert 'ratio = gap / gap + kept["ratio"]' in lines


def test_without_jit_a_step_sees_real_numbers_and_gives_the_same_run():
    base, seen = counter(), []

    def step(key, state, batch):
        seen.append(int(state.params["steps"]))  # A tracer would refuse.
        return base.step(key, state, batch)

    stream = data.batch_stream([FIVE, FIVE], batch_size=4)
    with jax.disable_jit():
        eager = cljax.run(replace(base, step=step), stream, online=True)
    compiled = cljax.run(base, stream, online=True)
    assert seen == [0, 1, 2, 3] and eager.state.params == compiled.state.params
    assert (eager.accuracy == compiled.accuracy).all() and eager.online == compiled.online
