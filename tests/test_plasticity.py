from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats

import cljax
from cljax import data, networks, plasticity
from tests.helpers import KEY, batch, numerical_gradient, results, saved, toy_images, train

MLP, BATCH = networks.mlp(3, width=5), batch(0, 40, real=30)


def hidden(params, x):
    first = np.maximum(x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"], 0)
    return first, np.maximum(first @ params["Dense_1"]["kernel"] + params["Dense_1"]["bias"], 0)


def with_dead_units(state):
    """Unit 1 of the first layer, and unit 3 of the second, are the only ones that never fire."""
    params = jax.tree.map(np.array, state.params)
    params["Dense_0"]["bias"][:], params["Dense_1"]["bias"][:] = 2, 9
    params["Dense_0"]["bias"][1] = params["Dense_1"]["bias"][3] = -99
    return replace(state, params=params)


def test_l2_init_adds_the_gradient_of_its_penalty():
    start, now = np.float32([1, -2]), np.float32([3, 5])
    transformation = plasticity.l2_init(0.3)
    found, _ = transformation.update(jnp.ones(2), transformation.init(start), now)
    expected = 1 + numerical_gradient(lambda w: 0.3 * np.square(w - start).sum(), now)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_shrink_and_perturb_adds_fresh_noise_of_each_arrays_first_size():
    optimizer = optax.chain(optax.sgd(1.0), plasticity.shrink_and_perturb(0.25, 0.1))
    params = {"kernel": 3 * jax.random.normal(KEY, (101, 99)), "bias": jnp.zeros(3)}
    state, gradient, noises = optimizer.init(params), optax.tree.ones_like(params), []
    for _ in range(2):
        updates, state = jax.jit(optimizer.update)(gradient, state, params)
        new = optax.apply_updates(params, updates)
        np.testing.assert_allclose(new["bias"], -0.75)
        noises.append(np.ravel(new["kernel"] - 0.75 * (params["kernel"] - 1)))
    uniform = scipy.stats.uniform(-0.3 * 3**0.5, 0.6 * 3**0.5)
    assert scipy.stats.kstest(noises[0], uniform.cdf).statistic < 0.02
    assert abs(np.corrcoef(*noises)[0, 1]) < 0.05
    other = optimizer.init(optax.tree.scale(1.5, params))
    assert not np.array_equal(other[1].key, optimizer.init(params)[1].key)


def test_the_measures_are_numpys_and_leave_padding_out():
    learner = plasticity.measured(cljax.sgd(MLP, optax.sgd(0.1)), MLP)
    state = with_dead_units(learner.init(KEY, BATCH))
    _, info = jax.jit(learner.end_stage)(KEY, state, jax.tree.map(lambda leaf: leaf[None], BATCH))
    values = np.linalg.svd(hidden(state.params, BATCH.x[:30])[1], compute_uv=False)
    assert info["dormant_units"] == pytest.approx(2 / 10)
    assert info["feature_rank"] == pytest.approx(np.exp(scipy.stats.entropy(values)), rel=1e-3)


def test_measuring_changes_nothing_of_a_method_with_hooks():
    stream = data.batch_stream(data.permuted(toy_images(3), count=2), batch_size=4)
    learner = cljax.ewc(MLP, optax.sgd(0.1), fisher_examples=8)
    plain, measured = (
        cljax.run(each, stream) for each in (learner, plasticity.measured(learner, MLP))
    )
    chex.assert_trees_all_close(plain.state, measured.state, atol=1e-6)
    assert "feature_rank" in measured.stages[1]


def test_redo_resets_exactly_the_dormant_units_when_that_is_due():
    optimizer = optax.chain(plasticity.l2_init(0.01), optax.adam(1e-3))
    learner, plain = cljax.redo(MLP, optimizer, period=2), cljax.sgd(MLP, optimizer)
    state = with_dead_units(learner.init(KEY, BATCH))
    for _ in range(2):
        before, (state, _) = state, jax.jit(learner.step)(KEY, state, BATCH)
        expected, _ = jax.jit(plain.step)(KEY, before, BATCH)
    assert before.params["Dense_0"]["bias"][1] < -98
    reset = jax.tree.map(lambda leaf: np.zeros(leaf.shape, bool), state.params)
    for (own, following), unit in ((("Dense_0", "Dense_1"), 1), (("Dense_1", "head"), 3)):
        reset[own]["kernel"][:, unit] = reset[own]["bias"][unit] = True
        reset[following]["kernel"][unit] = True
        assert not state.params[following]["kernel"][unit].any()
        assert state.params[own]["bias"][unit] == 0
    moved = jax.tree.map(lambda a, b: abs(a - b) > 1e-6, state.params, expected.params)
    chex.assert_trees_all_equal(moved, reset)
    moments = optax.tree.get(state.opt_state, "nu"), optax.tree.get(expected.opt_state, "nu")
    zeroed = jax.tree.map(lambda mask, leaf: np.where(mask, 0, leaf), reset, moments[1])
    chex.assert_trees_all_close(moments[0], zeroed, atol=1e-9)
    chex.assert_trees_all_close(
        *(
            MLP.apply(KEY, s.params, {}, BATCH.x, mode=cljax.types.EVALUATE)[0]
            for s in (state, expected)
        ),
        atol=1e-5,
    )


def test_redo_refuses_a_model_with_no_hidden_unit():
    learner = cljax.redo(networks.mlp(3, depth=0), optax.sgd(0.1))
    with pytest.raises(cljax.InputError, match="between two dense layers"):
        jax.eval_shape(learner.step, KEY, learner.init(KEY, BATCH), BATCH)


def test_the_flags_reach_any_method_and_each_stage_is_measured(tmp_path):
    flags = "--method", "er", "--budget", "smoke", "--examples", 200, "--width", 8
    remedies = "--l2-init", 0.01, "--shrink", 1, "--perturb", 0.001, "--measure-plasticity"
    assert train(tmp_path, *flags, *remedies) == 0
    arrays = saved(tmp_path)[1]
    size = arrays["params.Dense_0.kernel"].std() / arrays["opt_state.0.Dense_0.kernel"].std()
    assert size == pytest.approx(0.001, rel=0.05)
    assert all(0 <= stage["feature_rank"] <= 8 for stage in results(tmp_path)["stages"][0])
