"""cljax against itself: how cost grows with capacity, components, seeds and stream length.

python -m benchmarks.scaling --data-dir DIR
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cljax
from benchmarks import common
from benchmarks.common import KEY
from cljax import buffers
from cljax.engine.devices import Layout
from cljax.engine.history import Run
from cljax.engine.loop import Group
from cljax.experiment.config import resolve

Rows = Iterator[dict[str, Any]]


def ratio(work: str, first: float, second: float, unit: str = "s") -> dict[str, Any]:
    scale = {"ms": 1e3, "µs": 1e6}.get(unit, 1)
    measured = f"{scale * first:.3g} {unit} against {scale * second:.3g} {unit}"
    return common.shown(work=work, measured=measured, ratio=round(first / second, 2))


def products(data_dir: str | None) -> Rows:
    train = common.trainer(resolve("quantile", "rotated-mnist"), data_dir, Layout())
    # The forward, weight-gradient and input-gradient products of 768 examples, each in the
    # layout that needs no transposing.
    layers = ((784, 100), (100, 100), (100, 10))
    shapes = [(768, i, o) for i, o in layers] + [(i, 768, o) for i, o in layers]
    shapes += [(768, o, i) for i, o in layers[1:]]
    pairs = [(jnp.ones((a, b)), jnp.ones((b, c))) for a, b, c in shapes]

    def multiply(key: Any, carry: Any, _: None) -> Any:
        # Each result feeds one entry back, so that no product leaves the loop.
        return [(a.at[0, 0].set(1e-6 * y[0, 0]), b, a @ b) for a, b, y in carry]

    bare = common.Repeated(multiply, [(a, b, a @ b) for a, b in pairs], None, 704)
    times = common.interleaved({"run": train, "bare": bare}, 5)
    yield ratio("A `quantile` run's training, against its bare matrix products", *times.values())


def capacity(data_dir: str | None) -> Rows:
    def cycle(key: Any, carry: Any, x: Any) -> Any:
        memory = buffers.reservoir_add(key, carry[0], x)
        return memory, buffers.sample(key, memory, size=64)[0]

    x, works = common.images(64, classes=10, channels=1).x, {}
    for size in (1_000_000, 10_000):
        memory = buffers.empty(x[0], capacity=size)
        full = replace(memory, arrival=jnp.arange(size), seen=jnp.int32(size))
        works[size] = common.Repeated(cycle, (full, x), x, 200)
    times = [time / 200 for time in common.interleaved(works).values()]
    yield ratio(
        "Inserting and sampling 64 images, at capacity 1,000,000 against 10,000", *times, "µs"
    )
    batch, works = common.images(10, classes=10, channels=1), {}
    for size in (1_000_000, 10_000):
        learner = cljax.er(
            cljax.networks.mlp(10), optax.sgd(0.01), memory_size=size, replay_size=10
        )
        works[size] = stepper(learner, learner.init(KEY, batch), batch, 500)
    times = [time / 500 for time in common.interleaved(works).values()]
    yield ratio("A whole `er` step, at the same two capacities", *times, "µs")


def stepper(learner: cljax.Learner, state: Any, data: Any, count: int) -> common.Repeated:
    return common.Repeated(lambda *given: learner.step(*given)[0], state, data, count)


def components(data_dir: str | None) -> Rows:
    model, optimizer, data = cljax.networks.conv4(5, width=32), optax.adam(1e-4), common.episodes()
    # The model of the inputs would spare most components their adaptation.
    vcbml = partial(cljax.vcbml, model, optimizer, model_inputs=False)
    learners = {
        "maml": cljax.maml(model, optimizer),
        "one": vcbml(components=1),
        "six": vcbml(),
        "samples": vcbml(components=1, weight_samples=3),
        "inputs": vcbml(model_inputs=True),
    }
    works = {n: stepper(one, jax.jit(one.init)(KEY, data), data, 1) for n, one in learners.items()}
    four = jax.jit(learners["six"].init)(KEY, data)
    four = replace(four, extras=replace(four.extras, is_open=jnp.arange(6) < 4))
    six = works["six"]
    turns = {**works, "four": lambda: six.program(jax.tree.map(jnp.copy, four), *six.rest)}
    t = {name: time / 4 for name, time in common.interleaved(turns, 15).items()}
    yield ratio(
        "A `vcbml` episode with 1 component open of 6, against `maml`", t["six"], t["maml"], "ms"
    )
    yield ratio("The same for each of 4 open components", t["four"] / 4, t["maml"], "ms")
    yield ratio("The same for each of 3 weight samples", t["samples"] / 3, t["maml"], "ms")
    yield ratio("`vcbml` with 5 closed components, against none", t["six"], t["one"], "ms")
    yield ratio("`vcbml` with its model of the inputs, against none", t["inputs"], t["six"], "ms")


def seeds(data_dir: str | None) -> Rows:
    four = resolve("quantile", "rotated-mnist", seeds=range(4), given={"examples": 10_000})
    works = {
        "vmap": common.trainer(four, data_dir, Layout(runs_per_device=4)),
        "one": common.trainer(replace(four, seeds=[0]), data_dir, Layout()),
    }
    times = common.interleaved(works, 3)
    yield ratio("4 `quantile` seeds under `vmap`, against in turn", times["vmap"], 4 * times["one"])


def gss(data_dir: str | None) -> Rows:
    works = {
        n: common.trainer(resolve(n, "rotated-mnist"), data_dir, Layout()) for n in ("gss", "er")
    }
    yield ratio("A `gss` run's training, against `er`'s", *common.interleaved(works, 3).values())


def length(data_dir: str | None) -> Rows:
    script = """
import json, sys, optax, cljax
from cljax import data
mnist = data.whole(data.load("mnist", sys.argv[1] or None))
learner = cljax.er(cljax.networks.mlp(10), optax.sgd(0.05))
from benchmarks.scaling import timed_stream
seconds = timed_stream(learner, data.batch_stream([mnist] * int(sys.argv[2]), batch_size=128))
# Linux only. getrusage would report the parent's peak, which a child inherits.
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(json.dumps([seconds, int(peak) / 1024]))
"""
    found = [json.loads(common.process("-c", script, data_dir or "", n)[1]) for n in (30, 3)]
    yield ratio("30 stages of MNIST against 3: time, less compiling", found[0][0], found[1][0])
    yield ratio("The same: the process's peak memory", found[0][1], found[1][1], "MB")


def timed_stream(learner: cljax.Learner, stream: Any) -> float:
    layout, recipe = Layout(), jax.tree_util.Partial(lambda stage: learner)
    run = Run(recipes=[recipe] * len(stream.stages), stream=stream, seed=0)
    inputs = layout.share(stream.inputs())
    whole = common.seconds(lambda: list(Group([run], layout, inputs).advance()))
    return whole - layout.compile_seconds


def compiling(data_dir: str | None) -> Rows:
    script = """
import jax, optax, cljax
from benchmarks import common
from cljax.engine.compiler import cache_compilations
cache_compilations()
learner, data = cljax.vcbml(cljax.networks.conv4(5, width=32), optax.adam(1e-3)), common.episodes()
state = jax.eval_shape(learner.init, common.KEY, data)
print(common.seconds(lambda: jax.jit(learner.step).lower(common.KEY, state, data).compile()))
"""
    flags = ("-m", "cljax.train", "--method", "vcbml", "--budget", "smoke", "--width", 32)
    flags += ("--meta-batch", 4, "--episodes", 24, "--test-queries", 15)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "from the persistent cache"):
            common.process(*flags, "--out", Path(folder, name), XDG_CACHE_HOME=folder)
            found = json.loads(Path(folder, name, "results.json").read_text("utf-8"))["seconds"]
            step = float(common.process("-c", script, XDG_CACHE_HOME=folder)[1])
            work = f"Tracing and compiling `vcbml`'s step, {name}"
            yield common.shown(work=work, measured=f"{step:.1f} s", ratio="")
            work = f"The same with its `init` and test, {name}"
            yield common.shown(work=work, measured=f"{found['compile']:.1f} s", ratio="")
    for flags in (["--help"], ["--list"], ["--method", "vcbml", "--oops"]):
        time = statistics.median(common.process("-m", "cljax.train", *flags)[0] for _ in range(5))
        yield common.shown(work=f"`{' '.join(flags)}`", measured=f"{time:.2f} s", ratio="")


PARTS = {f.__name__: f for f in (products, capacity, components, seeds, gss, length, compiling)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="measure these parts alone")
    options = parser.parse_args()
    rows = [row for name in options.only or PARTS for row in PARTS[name](options.data_dir)]
    kept = common.stored("scaling") if options.only else []
    common.save("scaling", list({row["work"]: row for row in kept + rows}.values()))


if __name__ == "__main__":
    main()
