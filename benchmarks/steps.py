"""Compile time, steady time, memory and arithmetic rate of every jitted step.

python -m benchmarks.steps [METHOD...]

With methods named, it times those alone, and keeps the other stored rows.
"""

import math
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from benchmarks import common
from benchmarks.common import KEY
from cljax import adaptation, buffers, crp, networks, risk
from cljax.losses import cross_entropy
from cljax.methods.registry import METHODS
from cljax.parts import Network

Case = tuple[str, Callable[..., Any], Any, Any, int]


def product_flops(jaxpr: Any, branch: Callable[..., float]) -> float:
    """The floating-point operations in a program's matrix products and convolutions.

    A loop whose length depends on the data counts once. That is right for a mixture of one
    component, but not for GEM's passes over its memory.
    """
    total = 0.0
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right = (variable.aval.shape for variable in equation.invars)
            if name == "dot_general":
                depth = math.prod(left[axis] for axis in options["dimension_numbers"][0][0])
            else:
                depth = math.prod(right) // right[options["dimension_numbers"].rhs_spec[0]]
            total += 2 * depth * equation.outvars[0].aval.size
        elif inner := [product_flops(sub, branch) for sub in jaxprs_in_params(options)]:
            if options.get("branches_platforms"):
                total += min(inner)
            else:
                total += branch(inner) if name == "cond" else sum(inner) * options.get("length", 1)
    return total


def pieces() -> Iterator[Case]:
    batch = common.images(512, classes=10, channels=1)
    memory = buffers.empty(batch.x[0], capacity=10_000)
    memory = buffers.ring_add(memory, jnp.tile(batch.x, (20, 1, 1, 1)))
    yield "reservoir insert, 512 images", buffers.reservoir_add, memory, batch.x, 200
    yield (
        "ring insert, 512 images",
        lambda key, *rest: buffers.ring_add(*rest),
        memory,
        batch.x,
        200,
    )

    def draw(key: Any, carry: Any, _: None) -> Any:
        return carry[0], buffers.sample(key, carry[0], size=64)[0]

    yield "sample, 64 images", draw, (memory, batch.x[:64]), None, 200
    for quantile in (risk.gaussian_quantile, risk.kde_quantile):
        slope = jax.grad(partial(quantile, alpha=0.9999))
        name = f"`{quantile.__name__}` and its gradient, 704 risks"
        yield (
            name,
            lambda key, r, _, f=slope: r + 1e-6 * f(r),
            jax.random.uniform(KEY, 704),
            None,
            200,
        )

    def crp_update(key: Any, counts: Any, evidence: Any) -> Any:
        return counts + crp.responsibilities(crp.stick_posterior(counts, 1.0), evidence, counts > 0)

    yield "CRP update, 6 components", crp_update, jnp.ones(6), jnp.zeros(6), 200
    model, support = networks.conv4(5, width=32), common.images(25, classes=5, channels=3)
    params, model_state = jax.jit(model.init)(KEY, support.x)
    loss = Network(model, cross_entropy, transductive=True, stochastic=True).support_loss

    def inner_loop(key: Any, params: Any, support: Any) -> Any:
        return adaptation.adapt(key, loss, params, model_state, support, rate=0.01, steps=3)[0]

    yield "inner loop, 3 steps", inner_loop, params, support, 4


def methods(names: Iterable[str]) -> Iterator[Case]:
    conv4 = networks.conv4(5, width=32)
    conv4 = replace(conv4, init=jax.jit(conv4.init))  # Compiled once, for all the methods.
    for name, method in ((name, METHODS[name]) for name in names):
        if method.feed != "stage" or name.startswith("vcbml-"):  # Another method's step.
            continue
        if "ridge" in method.settings or not method.needs.optimizer:  # See benchmarks.instant.
            continue
        if method.family == "stream":
            model, data, count = networks.mlp(10), common.images(128, classes=10, channels=1), 100
            learner = method.load()(model, optax.sgd(0.01))
        else:
            model, data, count = conv4, common.episodes(), 2
            options = {"components": 1} if "components" in method.settings else {}
            learner = method.load()(model, optax.adam(1e-3), **options | method.variant)
        state = learner.init(KEY, data)
        if method.family == "stream":  # Past a boundary, so that penalties and anchors are at work.
            state, _ = jax.jit(learner.step)(KEY, state, data)
            state, _ = jax.jit(learner.end_stage)(KEY, state, jax.tree.map(lambda a: a[None], data))
        yield (
            f"`{name}` step",
            lambda *given, step=learner.step: step(*given)[0],
            state,
            data,
            count,
        )


def main() -> None:
    square = jnp.ones((1024, 1024))
    product = jax.jit(jnp.matmul)
    rates, rows = [], []
    cases = methods(names) if (names := sys.argv[1:]) else (*pieces(), *methods(METHODS))
    for name, step, carry, data, count in cases:
        repeated = common.Repeated(step, carry, data, count)
        works = {"step": repeated, "products": lambda: [product(square, square) for _ in range(4)]}
        times = common.interleaved(works, 5)
        each = times["step"] / count
        rates.append(4 * 2 * 1024**3 / times["products"])
        jaxpr = jax.make_jaxpr(step)(KEY, carry, data).jaxpr
        jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        # A full GSS memory takes its cheap branch. Every other cond here takes its dear one.
        flops = product_flops(jaxpr, min if "gss" in name else max)
        rows.append(
            common.shown(
                step=name,
                compile_seconds=round(repeated.compile_seconds, 2),
                microseconds=round(1e6 * each, 1),
                peak_megabytes=round(common.peak_bytes(repeated.program) / 1e6, 2),
                share_of_product_rate="" if "`gem`" in name else round(flops / each / rates[-1], 2),
            )
        )
    rows = list(
        {row["step"]: row for row in (common.stored("steps") if names else []) + rows}.values()
    )
    common.save("steps", rows, product_gflops=round(statistics.median(rates) / 1e9))


if __name__ == "__main__":
    main()
