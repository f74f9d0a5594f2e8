from functools import partial

import chex
import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cljax
from cljax import networks
from cljax.networks.convolution import conv_general_dilated
from cljax.types import EVALUATE, TRAIN
from tests.helpers import KEY, SMALL, batch

LAYOUT = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}


def noise(*shape, seed=0):
    return jnp.float32(np.random.default_rng(seed).normal(size=shape))


@pytest.mark.parametrize(
    ("kernel", "strides", "padding", "options"),
    [
        ((3, 3, 4, 5), (1, 1), "SAME", {}),
        ((3, 3, 4, 16), (1, 1), "SAME", {}),
        ((2, 4, 4, 5), (1, 1), "SAME", {}),
        ((3, 2, 4, 5), (1, 1), "VALID", {}),
        ((3, 3, 4, 5), (2, 1), [(2, 0), (1, 1)], {}),
        ((1, 1, 4, 5), (2, 2), "SAME", {}),
        ((3, 3, 2, 4), (1, 1), "SAME", {"feature_group_count": 2}),
        ((3, 3, 4, 4), (1, 1), "SAME", {"rhs_dilation": (2, 2)}),
    ],
)
def test_the_convolution_and_its_gradients_match_the_native_one(kernel, strides, padding, options):
    def both(conv):
        def total(x, k):
            return jnp.sin(conv(x, k, strides, padding, **LAYOUT, **options)).sum()

        return jax.jit(jax.value_and_grad(total, (0, 1)))(noise(2, 7, 6, 4), noise(*kernel) / 3)

    chex.assert_trees_all_close(
        both(conv_general_dilated), both(jax.lax.conv_general_dilated), atol=1e-4
    )


def textbook_conv4(params, x, real):
    for index in range(4):
        p = params[f"block{index}"]
        x = jax.lax.conv_general_dilated(x, p["kernel"], (1, 1), "SAME", **LAYOUT)
        x = (x - x[:real].mean((0, 1, 2))) / jnp.sqrt(x[:real].var((0, 1, 2)) + 1e-5)
        x = nn.max_pool(nn.relu(x * p["scale"] + p["bias"]), (2, 2), (2, 2))
    return x.reshape(len(x), -1) @ params["head"]["kernel"] + params["head"]["bias"]


@pytest.fixture(scope="module")
def conv4():
    model, x = networks.conv4(3, width=4), noise(5, 28, 19, 3) + 1
    params, state = jax.jit(model.init)(KEY, x)
    leaves, structure = jax.tree.flatten(params)
    params = structure.unflatten([noise(*a.shape, seed=i) for i, a in enumerate(leaves)])
    assert (params["block1"]["scale"] < 0).any()
    return model, params, state, x


def test_conv4_and_its_gradient_match_the_textbook_with_padding_and_negative_scales(conv4):
    model, params, state, x = conv4

    def ours(params):
        return model.apply(KEY, params, state, x, mode=TRAIN, mask=jnp.arange(5) < 3)[0]

    def measure(network):
        return jax.jit(jax.value_and_grad(lambda p: jnp.sin(network(p)).sum()))(params)

    expected = measure(partial(textbook_conv4, x=x, real=3))
    chex.assert_trees_all_close(measure(ours), expected, rtol=2e-3, atol=2e-3)


def test_conv4s_running_statistics_converge_to_the_batchs(conv4):
    model, params, state, x = conv4
    apply = jax.jit(partial(model.apply, KEY, params), static_argnames="mode")
    for _ in range(150):
        outputs, state = apply(state, x, mode=TRAIN)
    np.testing.assert_allclose(apply(state, x[:1], mode=EVALUATE)[0], outputs[:1], atol=1e-3)


def test_a_constant_batch_has_finite_second_derivatives(conv4):
    model, params, state, x = conv4

    def loss(params):
        return jnp.square(model.apply(KEY, params, state, 1e-9 * x, mode=TRAIN)[0]).sum()

    chex.assert_tree_all_finite(jax.jit(lambda p: jax.jvp(jax.grad(loss), (p,), (p,)))(params))


def test_padding_enters_no_statistic_of_a_users_batch_norm():
    x, mode = batch(0).x, cljax.Mode(stochastic=False, statistics="batch")
    params, state = SMALL.init(KEY, x)
    padded = SMALL.apply(KEY, params, state, x.at[5:].set(1e3), mode=mode, mask=jnp.arange(8) < 5)
    plain = SMALL.apply(KEY, params, state, x[:5], mode=mode)
    chex.assert_trees_all_close((padded[0][:5], padded[1]), plain, atol=1e-5)


def test_the_mode_overrides_switches_set_in_the_module():
    class Fixed(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(x)
            return nn.Dropout(0.5)(x, deterministic=not train)

    model, x = networks.from_linen(Fixed()), 5 + noise(50, 4)
    apply = partial(model.apply, KEY, *model.init(KEY, x), x)
    np.testing.assert_allclose(apply(mode=EVALUATE)[0], x, rtol=1e-4)
    assert 0.3 < (apply(mode=TRAIN)[0] == 0).mean() < 0.7
    normalised = apply(mode=cljax.Mode(stochastic=False, statistics="batch"))[0]
    np.testing.assert_allclose(normalised.mean(0), 0, atol=1e-4)


def test_features_are_the_heads_input_and_bytes_are_scaled():
    model, x = networks.mlp(3, width=7), jnp.uint8([[0, 51, 255]])
    params, state = model.init(KEY, x)
    features, _ = model.features(KEY, params, state, x, mode=EVALUATE)
    outputs, _ = model.apply(KEY, params, state, jnp.array([[0, 0.2, 1]]), mode=EVALUATE)
    np.testing.assert_allclose(features @ params["head"]["kernel"], outputs, rtol=1e-5)


def test_a_users_conv_is_native_everywhere_but_on_a_cpu():
    module = nn.Sequential([nn.Conv(4, (3, 3)), lambda x: x.mean((1, 2))])
    model, x = networks.from_linen(module), noise(1, 5, 5, 2)
    forward = jax.jit(lambda p: model.apply(KEY, p, {}, x, mode=TRAIN)[0])
    for platform, native in (("cpu", False), ("cuda", True), ("tpu", True)):
        text = jax.export.export(forward, platforms=[platform])(model.init(KEY, x)[0]).mlir_module()
        assert ("stablehlo.convolution" in text) == native


def test_resnet18_has_the_usual_number_of_weights():
    params, _ = jax.eval_shape(networks.resnet18(100).init, KEY, jnp.zeros((1, 32, 32, 3)))
    stem, head = 3 * 9 * 64 + 128, 512 * 100 + 100
    widths = [
        (64, 64),
        (64, 64),
        (64, 128),
        (128, 128),
        (128, 256),
        (256, 256),
        (256, 512),
        (512, 512),
    ]
    blocks = sum(9 * a * b + 9 * b * b + 4 * b + (a * b + 2 * b) * (a != b) for a, b in widths)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == stem + blocks + head


def test_bfloat16_keeps_float32_weights_and_agrees_roughly(conv4):
    model, params, state, x = conv4
    half = networks.conv4(3, width=4, dtype="bfloat16")
    chex.assert_trees_all_equal_dtypes(jax.eval_shape(half.init, KEY, x), (params, state))
    rough, exact = (
        jax.jit(partial(m.apply, mode=TRAIN))(KEY, params, state, x)[0] for m in (half, model)
    )
    assert (
        rough.dtype == jnp.float32 and 0 < np.abs(rough - exact).max() < 0.1 * np.abs(exact).max()
    )


def test_crop_and_flip_gives_every_shift_and_mirror_and_nothing_else():
    image = np.arange(1, 10, dtype=np.uint8).reshape(3, 3, 1)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[i : i + 3, j : j + 3] for i in range(3) for j in range(3)]
    found = networks.crop_and_flip(KEY, np.stack([image] * 300), padding=1)
    expected = {crop[:, ::side].tobytes() for crop in crops for side in (1, -1)}
    assert {crop.tobytes() for crop in np.asarray(found)} == expected


def test_raw_inputs_are_stored_and_augmented_afresh_at_replay():
    model = networks.with_augmentation(networks.mlp(3), lambda k, x: x + jax.random.normal(k))
    learner, data = cljax.er(model, optax.sgd(0.1), memory_size=8, replay_size=8), batch(0)
    step = jax.jit(learner.step)
    state, _ = step(KEY, learner.init(KEY, data), data)
    np.testing.assert_array_equal(state.memory.data["x"], data.x)
    keys = jax.random.split(KEY)
    first, second = (step(key, state, batch(1, real=0))[1]["loss"] for key in keys)
    assert abs(first - second) > 1e-3
    chex.assert_trees_all_equal(*(learner.predict(key, state, data.x) for key in keys))
