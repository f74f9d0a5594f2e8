"""Tight PyTorch loops, with their data preloaded as floats. `benchmarks.peers` drives them.

The argument is the device. Each line on standard input names a piece of work, and is answered
with one line of JSON.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F


def clock() -> float:
    """The time, once the device has finished its work."""
    if torch.get_default_device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def new_mlp() -> list[torch.Tensor]:
    params = []
    for inputs, outputs in ((784, 100), (100, 100), (100, 10)):
        kernel = torch.nn.init.xavier_uniform_(torch.empty(outputs, inputs))
        params += [kernel, torch.zeros(outputs)]
    return [p.requires_grad_() for p in params]


def mlp(params: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    x = F.relu(F.linear(x, params[0], params[1]))
    return F.linear(F.relu(F.linear(x, params[2], params[3])), params[4], params[5])


def er(data: Any, batch_size: int, replay_size: int, memory_size: int, rate: float) -> dict:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    order = rng.permutation(len(data["x"]))
    x, y = torch.tensor(data["x"][order]).flatten(1) / 255, torch.tensor(data["y"][order]).long()
    params = new_mlp()
    memory_x, memory_y = torch.zeros(memory_size, 784), torch.zeros(memory_size, dtype=torch.long)
    start = clock()
    for seen in range(0, len(x), batch_size):
        new_x, new_y = x[seen : seen + batch_size], y[seen : seen + batch_size]
        held = min(seen, memory_size)
        drawn = torch.as_tensor(rng.choice(held, min(held, replay_size), replace=False))
        outputs = mlp(params, torch.cat([new_x, memory_x.index_select(0, drawn)]))
        loss = F.cross_entropy(outputs, torch.cat([new_y, memory_y.index_select(0, drawn)]))
        gradients = torch.autograd.grad(loss, params)
        with torch.no_grad():
            torch._foreach_add_(params, gradients, alpha=-rate)
        numbers = np.arange(seen, seen + len(new_x))
        slots = np.where(numbers < memory_size, numbers, rng.integers(0, numbers + 1))
        if len(kept := np.flatnonzero(slots < memory_size)):
            memory_x[slots[kept]], memory_y[slots[kept]] = new_x[kept], new_y[kept]
    seconds = clock() - start
    guesses = mlp(params, torch.tensor(data["test_x"]).flatten(1) / 255).argmax(1).cpu().numpy()
    return {"seconds": seconds, "accuracy": float(np.mean(guesses == data["test_y"]))}


def plasticity(data: Any, stages: int, threads: int) -> dict:
    """`plasticity-mnist`: the online accuracy, then each stage's test, dormant units and rank."""
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Adam's averages for dead units would otherwise slow it.
    x, test_x = (torch.tensor(data[name]).flatten(1) / 255 for name in ("x", "test_x"))
    y, test_y = (torch.tensor(data[name]).long() for name in ("y", "test_y"))
    params, found = new_mlp(), []
    optimizer, start = torch.optim.Adam(params, 1e-3, fused=True), clock()
    for _ in range(stages):
        pixels, order, logits = torch.randperm(784), torch.randperm(len(x)), []
        inputs, labels = x[order].index_select(1, pixels), y[order]
        for batch, answers in zip(inputs.split(16), labels.split(16), strict=True):
            outputs = mlp(params, batch)
            optimizer.zero_grad()
            F.cross_entropy(outputs, answers).backward()
            optimizer.step()
            logits.append(outputs.detach())
        with torch.no_grad():
            online = (torch.cat(logits).argmax(1) == labels).float().mean()
            tested = (
                (mlp(params, test_x.index_select(1, pixels)).argmax(1) == test_y).float().mean()
            )
            first = F.relu(F.linear(inputs[:1000], *params[:2]))
            second = F.relu(F.linear(first, *params[2:4]))
            sizes = torch.stack([first.mean(0), second.mean(0)])
            dormant = (sizes <= 0.025 * sizes.mean(1, keepdim=True)).float().mean()
            values = torch.linalg.svdvals(second)
            rank = torch.special.entr(values / values.sum()).sum().exp()
        found.append([each.item() for each in (online, tested, dormant, rank)])
    return {"seconds": clock() - start, "accuracy": float(np.mean(found, axis=0)[0])}


def conv4_loss(params: list[torch.Tensor], x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    for kernel, scale, bias in zip(params[0:12:3], params[1:12:3], params[2:12:3], strict=True):
        x = F.batch_norm(F.conv2d(x, kernel, padding=1), None, None, scale, bias, training=True)
        x = F.relu(F.max_pool2d(x, 2))
    return F.cross_entropy(x.flatten(1) @ params[12] + params[13], y)


def maml(data: Any, channels_last: bool) -> dict:
    """The second-order meta-gradient, with one inner step, over a meta-batch."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    params = [torch.tensor(data[f"param{index}"]) for index in range(14)]
    params = [
        p.permute(3, 2, 0, 1).contiguous(memory_format=layout) if p.ndim == 4 else p for p in params
    ]
    params = [p.requires_grad_() for p in params]
    x = [
        [
            (torch.tensor(part) / 255).permute(0, 3, 1, 2).contiguous(memory_format=layout)
            for part in episode
        ]
        for episode in data["x"]
    ]
    y, start = torch.tensor(data["y"]).long(), clock()
    for (support, query), labels in zip(x, y, strict=True):
        slopes = torch.autograd.grad(
            conv4_loss(params, support, labels[0]), params, create_graph=True
        )
        adapted = [p - 0.1 * slope for p, slope in zip(params, slopes, strict=True)]
        (conv4_loss(adapted, query, labels[1]) / len(x)).backward()
    seconds = clock() - start
    gradients = [p.grad.permute(2, 3, 1, 0) if p.ndim == 4 else p.grad for p in params]
    return {"seconds": seconds, "gradient": torch.cat([g.flatten() for g in gradients]).tolist()}


if __name__ == "__main__":
    if sys.argv[1] != "cpu":  # A default device slows every call down a little.
        torch.set_default_device(sys.argv[1])
    for line in sys.stdin:
        request = json.loads(line)
        work = {"er": er, "maml": maml, "plasticity": plasticity}[request.pop("work")]
        data = np.load(request.pop("path"))
        print(json.dumps(work(data, **request) | {"torch": torch.__version__}), flush=True)
