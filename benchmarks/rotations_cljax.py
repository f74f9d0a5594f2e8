"""The work of `rotations_avalanche`, in cljax. Arguments: a data folder, then the angles."""

import json
import sys

import optax

import cljax
from cljax import data

if __name__ == "__main__":
    domains = data.rotated(data.load("mnist", sys.argv[1]), angles=[int(a) for a in sys.argv[2:]])
    learner = cljax.er(cljax.networks.mlp(10), optax.sgd(0.2), memory_size=500, replay_size=128)
    result = cljax.run(learner, data.batch_stream(domains, batch_size=128))
    print(json.dumps({"accuracy": result.accuracy[-1].mean()}))
