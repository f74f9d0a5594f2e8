"""One set of adapters, trained on through every stage: the baseline for O-LoRA and L2P.

python -m cljax.train --benchmark split-banking77 --max-tokens 24 \\
    --lora-rank 8 --method examples/plain_lora.py:plain_lora

It shares their two habits. The loss is among a batch's own classes, and the optimiser starts
afresh at each stage.
"""

from dataclasses import replace

from o_lora import among_present

import cljax


def plain_lora(model, optimizer):
    def end_stage(key, state, sample):
        return replace(state, opt_state=optimizer.init(state.params)), {}

    return replace(cljax.sgd(model, optimizer, loss=among_present), end_stage=end_stage)
