"""O-LoRA (Wang et al., 2023): new adapters for each stage, kept orthogonal to the earlier ones.

python -m cljax.train --benchmark split-banking77 --max-tokens 24 \\
    --model examples/o_lora.py:Adapted --method examples/o_lora.py:o_lora
"""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

import cljax
from cljax import losses, parts

TRAIN = cljax.Mode(stochastic=True, statistics="batch")
PLACES = ("query", "value")
GAIN = 16  # The encoder's features have unit length, from which a head would learn slowly.


class Adapted(nn.Module):
    """An encoder whose projections x W become x W + x A B, summed over the stages so far."""

    outputs: int
    encoder: cljax.encoders.Encoder
    lora_rank: int = 8

    @nn.compact
    def __call__(self, x):
        encoder, rank = self.encoder, self.lora_rank
        frozen = self.variable("frozen", "encoder", lambda: encoder.frozen).value
        lead, width = (len(PLACES), encoder.depth), encoder.width
        down = self.param("down", nn.initializers.normal(width**-0.5), (*lead, rank, width))
        up = self.param("up", nn.initializers.zeros, (*lead, rank, width))
        if self.has_variable("earlier", "down"):
            down = jnp.concatenate([self.get_variable("earlier", "down"), down], axis=2)
            up = jnp.concatenate([self.get_variable("earlier", "up"), up], axis=2)

        def adapter(layer, name, x):
            if name in PLACES:
                return x @ down[PLACES.index(name), layer].T @ up[PLACES.index(name), layer]

        features = encoder.apply(frozen.weights, x, adapter=adapter)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(GAIN * features)


def among_present(outputs, labels):
    """The cross-entropy among a batch's own classes, which leaves the others' outputs alone."""
    present = jnp.zeros(outputs.shape[1], bool).at[labels].set(True)
    return losses.cross_entropy(losses.among(present, outputs), labels)


@cljax.method("stream", boundaries=True)
def o_lora(model, optimizer, *, stage, orthogonality=0.5):
    """Descends the loss + orthogonality * sum |A_earlier A'|, and files A and B at a stage's end.

    Args:
        orthogonality: The weight of the penalty.
    """

    def init(key, batch):
        state = parts.initial_state(model, optimizer, key, batch)
        room = jnp.zeros_like(jnp.repeat(state.params["up"], stage.count, axis=2))
        earlier = {"down": room, "up": room}
        return replace(state, model_state=state.model_state | {"earlier": earlier})

    def step(key, state, batch):
        def objective(params):
            outputs, _ = model.apply(key, params, state.model_state, batch.x, mode=TRAIN)
            overlaps = state.model_state["earlier"]["down"] @ params["down"].mT
            loss = parts.mean_loss(among_present, outputs, batch)
            return loss + orthogonality * jnp.abs(overlaps).sum()

        loss, gradient = jax.value_and_grad(objective)(state.params)
        return parts.descend(optimizer, state, gradient), {"loss": loss}

    def end_stage(key, state, sample):
        fresh, _ = model.init(key, sample.x[0])
        start, earlier = stage.index * fresh["up"].shape[2], state.model_state["earlier"]
        file = partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=2)
        earlier = {name: file(earlier[name], state.params[name]) for name in earlier}
        params = state.params | {name: fresh[name] for name in earlier}
        state = replace(state, params=params, opt_state=optimizer.init(params))
        return replace(state, model_state=state.model_state | {"earlier": earlier}), {}

    predict = partial(parts.predict, model)
    return cljax.Learner(init=init, step=step, predict=predict, end_stage=end_stage)
