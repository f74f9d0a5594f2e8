"""Users' own Linen modules."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import cljax
from cljax import networks
from cljax.networks.convolution import conv_general_dilated
from tests.helpers import KEY, batch

X = batch(0).x


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9,), {"kernel_size": (3,), "padding": "CAUSAL"}),
        ((7, 6), {"kernel_size": (3, 2), "kernel_dilation": 2, "strides": (2, 1)}),
        ((5, 5), {"kernel_size": (3, 3), "feature_group_count": 4}),
        ((5, 5), {"kernel_size": (2, 2), "input_dilation": 2, "padding": 1}),
        ((4, 3, 3), {"kernel_size": (2, 2, 2), "feature_group_count": 2, "padding": "VALID"}),
    ],
)
def test_no_kind_of_convolution_takes_the_slow_path_and_all_equal_the_native(shape, options):
    x, native = jax.random.normal(KEY, (2, *shape, 4)), nn.Conv(8, **options)
    ours, params = native.clone(conv_general_dilated=conv_general_dilated), native.init(KEY, x)
    both = [jax.jit(jax.grad(lambda p, c=c: jnp.sin(c.apply(p, x)).sum())) for c in (ours, native)]
    chex.assert_trees_all_close(both[0](params), both[1](params), atol=1e-4)
    texts = [f.trace(params).lower(lowering_platforms=("cpu",)).as_text() for f in both]
    assert ["stablehlo.convolution" in text for text in texts] == [False, True]


def test_the_head_is_found_only_if_it_gives_the_outputs():
    assert networks.as_model(nn.Sequential([nn.Dense(4), nn.Dense(3)]), X).head == ("layers_1",)
    assert networks.as_model(nn.Sequential([nn.Dense(3), nn.softmax]), X).head is None
    with pytest.raises(cljax.InputError, match="a Flax module"):
        networks.as_model("mlp", X)


def test_resnet12_has_its_published_size():
    x = jnp.zeros((1, 28, 28, 3))
    params, _ = jax.eval_shape(networks.resnet12(5).init, KEY, x)
    assert round(sum(leaf.size for leaf in jax.tree.leaves(params)) / 1e6, 1) == 12.4
    assert params["head"]["kernel"].shape == (640, 5)
