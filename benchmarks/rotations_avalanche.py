"""ER on rotated MNIST, as Avalanche's users write it. Arguments: a data folder, then the angles."""

import json
import sys

import avalanche
import torch
from avalanche.benchmarks.classic import RotatedMNIST
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.training import Replay
from avalanche.training.plugins import EvaluationPlugin
from torch import nn

if __name__ == "__main__":
    angles = [int(angle) for angle in sys.argv[2:]]
    torch.manual_seed(0)
    benchmark = RotatedMNIST(
        len(angles),
        rotations_list=angles,
        dataset_root=sys.argv[1],
        train_transform=None,
        eval_transform=None,
    )
    layers = [nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)]
    for layer in layers[::2]:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    model = nn.Sequential(nn.Flatten(), *layers)
    strategy = Replay(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.2),
        criterion=nn.CrossEntropyLoss(),
        mem_size=500,
        train_mb_size=128,
        eval_mb_size=500,
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    )
    strategy.eval(benchmark.test_stream)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        found = strategy.eval(benchmark.test_stream)
    accuracy = next(value for name, value in found.items() if "Top1_Acc_Stream" in name)
    print(json.dumps({"accuracy": accuracy, "avalanche": avalanche.__version__}))
