"""L2P (Wang et al., 2022): each input picks a few learnt prompts for a frozen encoder.

python -m cljax.train --benchmark split-banking77 --max-tokens 24 \\
    --model examples/l2p.py:Prompted --method examples/l2p.py:l2p

The paper classifies an image by its prompts' outputs. A sentence encoder pools the text's own
tokens, and so does this.
"""

from dataclasses import replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

import cljax
from cljax import losses, parts

TRAIN = cljax.Mode(stochastic=True, statistics="batch")
GAIN = 16  # The encoder's features have unit length, from which a head would learn slowly.


class Prompted(nn.Module):
    """Puts before each input the prompts whose keys are nearest to its frozen features."""

    outputs: int
    encoder: cljax.encoders.Encoder
    pool: int = 10
    picked: int = 5
    length: int = 5

    @nn.compact
    def __call__(self, x):
        encoder, start = self.encoder, nn.initializers.normal(0.02)
        weights = self.variable("frozen", "encoder", lambda: encoder.frozen).value.weights
        keys = self.param("keys", start, (self.pool, encoder.size))
        prompts = self.param("prompts", start, (self.pool, self.length, encoder.width))

        # Each input picks for itself. A vote over a test batch would give its stage away.
        queries = parts.unit_length(encoder.apply(weights, x))
        cosines, picks = jax.lax.top_k(queries @ parts.unit_length(keys).T, self.picked)
        own = prompts[picks].reshape(len(x), -1, encoder.width)
        features = encoder.apply(weights, x, embed=lambda t: jnp.concatenate([own, t], axis=1))

        # The method reads this from the model's new state, and does not keep it.
        self.variable("found", "closeness", lambda: 0.0).value = cosines.sum(1)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(GAIN * features)


def l2p(model, optimizer, *, pull=0.1):
    """Descends the cross-entropy among a batch's own classes, less pull * the picked cosines.

    Args:
        pull: How strongly a picked key is drawn to its inputs.
    """

    def step(key, state, batch):
        def objective(params):
            outputs, found = model.apply(key, params, state.model_state, batch.x, mode=TRAIN)
            outputs = losses.among(parts.classes_in(batch, outputs.shape[1]), outputs)
            each = losses.cross_entropy(outputs, batch.y) - pull * found["found"]["closeness"]
            return losses.masked_mean(each, batch.mask)

        loss, gradient = jax.value_and_grad(objective)(state.params)
        return parts.descend(optimizer, state, gradient), {"loss": loss}

    def end_stage(key, state, sample):
        return replace(state, opt_state=optimizer.init(state.params)), {}

    init, predict = partial(parts.initial_state, model, optimizer), partial(parts.predict, model)
    return cljax.Learner(init=init, step=step, predict=predict, end_stage=end_stage)
