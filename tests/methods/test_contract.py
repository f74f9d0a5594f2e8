"""Every registered method goes through the same checks, with batch norm and dropout."""

import functools
import inspect
import pydoc
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax
import pytest

import cljax
from cljax import testing, trees
from cljax.methods.registry import METHODS
from tests.helpers import DISTINCT, SMALL, stacked

SIZES = {"memory_size": 12, "replay_size": 4, "components": 2, "anchors": 4, "anchor_steps": 2}
SIZES |= {"comparisons": 2, "fisher_examples": 8, "pathways": 2}
SIZES |= {"cool_down": 1, "pretraining": 1, "window": 3, "random_features": 12}
SIZES |= {"fit_epochs": 20, "constraints": 3, "pass_size": 4, "oversampling": 2}
RULES = ("prior", "evidence", "opening", "weighting")


def settings_for(name):
    method = METHODS[name]
    return {k: v for k, v in (SIZES | method.variant).items() if k in method.settings}


def build(name, **settings):
    given = (SMALL, optax.sgd(0.05)) if METHODS[name].needs.optimizer else (3,)
    return METHODS[name].load()(*given, **settings_for(name) | settings)


@functools.cache
def contract(name):
    method = METHODS[name]
    return testing.Contract(
        method.load(), family=method.family, needs=method.needs, **settings_for(name)
    )


def tiered(name, check):
    """The slow tier has the dear checks, but for one method of each kind."""
    quick = name in ("derpp", "icarl", "slda", "maml") or check in ("learns", "padding")
    return pytest.param(name, check, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize("name, check", [tiered(n, c) for n in DISTINCT for c in testing.CHECKS])
def test_every_method_keeps_the_contract(name, check, monkeypatch):
    if check == "lowers":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.numpy_rank_promotion("raise" if check == "jit_equals_eager" else "allow"):
        getattr(contract(name), check)()


@pytest.mark.parametrize("name", ["vcbml", "routed", "plda"])
def test_a_mixture_factors_and_solves_one_matrix_at_a_time(name):
    """A CPU's batched LAPACK call waits for the pool that it runs in, so two at once can hang."""
    learner, data, key = build(name), testing.toy_episodes(), jax.random.key(0)

    def stage(sample):
        state, _ = learner.begin_stage(key, learner.init(key, data), sample)
        state, _ = learner.step(key, state, data)
        return learner.predict(key, state, data.query.x[0], support=trees.take(data.support, 0))

    text = jax.jit(stage).trace(stacked(*[data] * 6)).lower(lowering_platforms=("cpu",)).as_text()
    calls = re.findall(r"@lapack_\w+\(.*: \(tensor<([\dx]+)xf32>", text)
    assert calls and all(shape.count("x") == 1 for shape in calls)


def test_weight_averaging_keeps_it_with_a_learner_that_has_hooks():
    testing.check_method(lambda *parts, decay=0.5: cljax.averaged(cljax.si(*parts), decay=decay))


def faulty(fault):
    def factory(model, optimizer, *, scale=1.0):
        base, calls = cljax.sgd(model, optimizer), []

        def step(key, state, batch):
            calls.append(None)
            if fault == "padding":
                batch = replace(batch, mask=jnp.ones_like(batch.mask))
            if fault == "jit_equals_eager":
                batch = replace(batch, x=batch.x * len(calls))
            if fault == "scan_and_vmap" and scale > 0:
                batch = replace(batch, x=batch.x * scale)
            if fault == "lowers":
                batch = replace(batch, x=jax.pure_callback(abs, batch.x, batch.x))
            new, info = base.step(key, state, batch)
            if fault == "stable_state":
                new = replace(new, extras=info["loss"])
            return state if fault == "learns" else new, info

        if fault == "grows":
            return replace(base, grow=lambda old, fresh: fresh)
        return replace(base, step=step)

    return factory


@pytest.mark.parametrize("fault", testing.CHECKS)
def test_each_check_catches_its_fault(fault, monkeypatch):
    monkeypatch.setattr(testing, "CHECKS", (fault,))
    with pytest.raises(AssertionError, match=f"the check {fault} failed"):
        testing.check_method(faulty(fault))


@pytest.mark.parametrize("name", ["sgd", "maml"])
def test_a_learner_that_ascends_its_loss_fails(name):
    def ascending(model, optimizer):
        return METHODS[name].load()(model, optax.chain(optimizer, optax.scale(-1)))

    with pytest.raises(AssertionError, match="the check learns failed"):
        testing.check_method(ascending, family=METHODS[name].family)


def test_the_checks_fix_the_precision_of_products():
    precisions = set()

    def watched(model, optimizer):
        base = cljax.sgd(model, optimizer)

        def step(*arguments):
            precisions.add(jax.config.jax_default_matmul_precision)
            return base.step(*arguments)

        return replace(base, step=step)

    with jax.default_matmul_precision("bfloat16"):
        testing.Contract(watched).scan_and_vmap()
    assert precisions == {"highest"}


@pytest.mark.parametrize("name", METHODS)
def test_help_is_readable_and_has_an_example(name):
    text = pydoc.render_doc(METHODS[name].load(), renderer=pydoc.plaintext)
    assert not re.search(r"Rule\(|<lambda>|Annotated", text)
    assert "Examples:" in text and "::" in text


@pytest.mark.parametrize("name", METHODS)
def test_the_registry_reads_the_factorys_true_settings(name):
    method = METHODS[name]
    parameters = inspect.signature(method.load()).parameters.values()
    keywords = {
        p.name: p.default
        for p in parameters
        if p.kind is p.KEYWORD_ONLY and p.name not in ("loss", "ways", "standardize", *RULES)
    }
    assert {key: setting.default for key, setting in method.settings.items()} == keywords
    assert getattr(cljax, method.factory.split(":")[1]) is method.load()
    for key in keywords:
        with pytest.raises(cljax.InputError, match=key):
            build(name, **{key: "nonsense"})
    with pytest.raises(TypeError, match="misspelt"):
        build(name, misspelt=1)
