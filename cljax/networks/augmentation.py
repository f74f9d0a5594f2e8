"""Changes to a model's images inside the jitted step: augmentation and normalisation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import chex
import jax
import jax.numpy as jnp

from cljax.types import Apply, Array, Key, Mode, Model, Tree, as_float


def crop_and_flip(key: Key, images: Array, *, padding: int = 4, flip: bool = True) -> Array:
    """Shifts each image of [N, H, W, C] by up to `padding` pixels, and mirrors half of them.

    This is the usual augmentation for CIFAR (He et al., 2016). What is shifted in is zero.

    Examples:
        >>> images = jax.ShapeDtypeStruct((2, 8, 8, 3), jnp.uint8)
        >>> jax.eval_shape(crop_and_flip, jax.random.key(0), images).shape
        (2, 8, 8, 3)
    """
    chex.assert_rank(images, 4)
    shift_key, flip_key = jax.random.split(key)
    padded = jnp.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * padding + 1)
    crops = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, (*at, 0), images.shape[1:]))(
        padded, corners
    )
    mirrored = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1)) & flip
    return jnp.where(mirrored, crops[:, :, ::-1], crops)


def with_augmentation(model: Model, augment: Callable[[Key, Array], Array]) -> Model:
    """A model that augments its inputs whenever its mode is stochastic.

    A method only ever sees raw inputs, so it stores those, and each replay is augmented afresh.

    Args:
        augment: (key, inputs) -> inputs of the same shape.

    Examples:
        >>> import cljax
        >>> with_augmentation(cljax.networks.resnet18(10), crop_and_flip).head
        ('head',)
    """

    def wrap(inner: Apply) -> Apply:
        def apply(
            key: Key, params: Tree, model_state: Tree, x: Array, *, mode: Mode, **kwargs: Any
        ) -> tuple[Array, Tree]:
            if mode.stochastic:
                key, augment_key = jax.random.split(key)
                x = augment(augment_key, x)
            return inner(key, params, model_state, x, mode=mode, **kwargs)

        return apply

    return _wrapped(model, wrap)


def with_normalisation(model: Model, means: Sequence[float], deviations: Sequence[float]) -> Model:
    """A model that first takes each channel, on a scale of 0 to 1, to (x - mean) / deviation.

    Inside `with_augmentation`, it normalises the padding too, as PyTorch recipes do.

    Examples:
        >>> import cljax
        >>> with_normalisation(cljax.networks.resnet32(10), [0.5] * 3, [0.25] * 3).head
        ('head',)
    """

    def scaled(x: Array) -> Array:
        mean, deviation = (
            jax.lax.broadcast_to_rank(jnp.array(v), x.ndim) for v in (means, deviations)
        )
        return (as_float(x) - mean) / deviation

    def wrap(inner: Apply) -> Apply:
        return lambda key, params, state, x, **more: inner(key, params, state, scaled(x), **more)  # type: ignore[return-value]

    return replace(_wrapped(model, wrap), init=lambda key, x: model.init(key, scaled(x)))


def _wrapped(model: Model, wrap: Callable[[Any], Any]) -> Model:
    return replace(
        model,
        apply=wrap(model.apply),
        features=model.features and wrap(model.features),
        dense_inputs=model.dense_inputs and wrap(model.dense_inputs),
    )
