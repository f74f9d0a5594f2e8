import functools
import re
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

import cljax
from cljax import crp, data, gaussian, trees
from cljax.adaptation import adapt_variational
from cljax.engine import programs
from cljax.engine.devices import Layout
from cljax.engine.evaluation import Judge
from cljax.engine.loop import Group
from cljax.experiment import build_data
from cljax.experiment import config as configs
from cljax.methods.episodic import input_model
from cljax.methods.registry import METHODS
from cljax.model import building
from tests.helpers import KEY, LINEAR, ROOT, SMALL, episodes, losses_of, numerical_gradient
from tests.methods.episodic_helpers import SIZES, A, B, adapted, continual, learner_of

EPISODES = episodes(0, 3)
SUPPORT, QUERIES = trees.take(EPISODES.support, 0), EPISODES.query.x[0]
SHARP = {"log_variance": -40.0, "inner_kl_weight": 0.0, "kl_phi_scale": 0.0, "inner_steps": 2}


def episode_losses(w):
    """The support and query losses after adapting, for each episode."""
    pairs = [trees.take((EPISODES.support, EPISODES.query), index) for index in range(3)]
    return np.array([[losses_of(adapted(w, p[0]), part).mean() for part in p] for p in pairs])


@pytest.mark.parametrize("chunk_size", [1, 2, 3])
def test_maml_descends_the_adapted_query_loss(chunk_size):
    learner = cljax.maml(LINEAR, optax.sgd(1.0), inner_steps=2, chunk_size=chunk_size)
    state = learner.init(KEY, EPISODES)
    moved, _ = jax.jit(learner.step)(KEY, state, EPISODES)
    expected = numerical_gradient(lambda w: episode_losses(w)[:, 1].mean(), state.params)
    np.testing.assert_allclose(state.params - moved.params, expected, atol=1e-5)


def two_open(learner):
    """A state with two different components open, and a third closed."""
    state = learner.init(KEY, EPISODES)
    means = state.params.mean + 0.2 * jax.random.normal(KEY, state.params.mean.shape)
    counts = jnp.array([3.0, 1.0, 0.0])
    kept = replace(state.extras, is_open=counts > 0, recent=counts, counts=counts)
    if kept.inputs is not None:  # Both have seen the same inputs, which then favour neither.
        seen = input_model.described(episodes(5, 20).support)
        kept = replace(kept, inputs=jax.vmap(lambda p: input_model.observe(p, *seen))(kept.inputs))
    return replace(state, params=replace(state.params, mean=means), extras=kept)


LOG_PI = np.array(
    [
        scipy.special.digamma(4) - scipy.special.digamma(6),
        2 * scipy.special.digamma(2) - scipy.special.digamma(6) - scipy.special.digamma(3),
    ]
)


@pytest.mark.parametrize("vectorize", ["never", "always"])
def test_a_vcbml_step_and_prediction_match_numpy_as_the_variance_vanishes(vectorize):
    options = {"nu": 0.5, "kl_divisor": 10.0, "components": 3, "weight_samples": 2}
    options |= {"vectorize": vectorize, "test_samples": 2 if vectorize == "always" else 0}
    learner = cljax.vcbml(LINEAR, optax.sgd(1.0), **SHARP, **options)
    state = two_open(learner)
    moved, info = jax.jit(learner.step)(KEY, state, EPISODES)
    means = np.float64(state.params.mean[:2])
    evidence = np.array([-0.5 * 6 * episode_losses(w).sum(1) for w in means])
    eta = scipy.special.softmax(LOG_PI[:, None] + evidence, axis=0)
    assert eta.min() > 0.01  # A lower share would count as none.
    np.testing.assert_allclose(moved.extras.counts[:2], np.add([3, 1], eta.sum(1)), rtol=1e-5)
    np.testing.assert_allclose(info["responsibilities"], [*eta.mean(1), 0], rtol=1e-4)
    for k, w in enumerate(means):
        fit = numerical_gradient(lambda w, k=k: eta[k] @ episode_losses(w).sum(1) / 3, w)
        pull = 0.05 * (w - state.extras.prior.mean[k])
        np.testing.assert_allclose(w - moved.params.mean[k], fit + pull, atol=2e-5)
    chex.assert_trees_all_equal(trees.take(moved.params, 2), trees.take(state.params, 2))

    found = jax.jit(learner.predict)(KEY, state, QUERIES, support=SUPPORT)
    tuned = [adapted(w, SUPPORT, 3) for w in means]
    path = [[losses_of(adapted(w, SUPPORT, n), SUPPORT).mean() for n in (1, 2, 3)] for w in means]
    weights = scipy.special.softmax(-np.mean(path, axis=1))
    each = scipy.special.softmax(np.float64(QUERIES) @ tuned, axis=2)
    np.testing.assert_allclose(found.probabilities(), np.tensordot(weights, each, 1), atol=1e-5)


def test_a_vcbml_step_is_gradient_ascent_on_equation_12():
    scales = {"likelihood_scale": 0.5, "kl_phi_scale": 0.02}
    options = {"nu": 0.3, "kl_phi_scale": 0.02, "kl_divisor": 50.0, "inner_kl_weight": 0.01}
    options |= {"components": 3, "weight_samples": 0, "log_variance": -2.0}
    options |= {"inner_steps": 2, "outer_support_weight": 0.0, "model_inputs": False}
    learner = cljax.vcbml(LINEAR, optax.sgd(1.0), **options)
    state = two_open(learner)
    moved, info = jax.jit(learner.step)(KEY, state, EPISODES)
    start = cljax.parts.mixture_of(state)
    sticks = {"gamma": crp.stick_posterior(start.counts, 1.0), "concentration": 1.0}

    def loss(key, q, batch):
        return cljax.losses.cross_entropy(batch.x @ q.mean, batch.y).mean()

    def bound(posterior, logits, episode):
        def adapt(q):
            inner = {"rate": 0.1, "kl_weight": 0.01, "steps": 2}
            return adapt_variational(KEY, loss, q, episode.support, **inner)[0]

        phi, eta = jax.vmap(adapt)(posterior), jnp.append(jax.nn.softmax(logits), 0)
        fits = -6 * jax.vmap(lambda q: loss(KEY, q, episode.query))(phi)
        terms = crp.elbo(replace(start, posterior=posterior), phi, fits, eta, **sticks)
        shared = jax.vmap(gaussian.kl)(posterior, start.prior)[:2].sum()
        terms = replace(terms, kl_sticks=0.0)  # No step changes that, so the loss leaves it out.
        return terms.total(0.0, **scales) / (0.5 * 6) - 0.3 / 50 * shared

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def mean_bound(posterior, logits):
        return jax.vmap(bound, (None, 0, 0))(posterior, logits, EPISODES).mean()

    def to_minimise(flat):
        value, (_, slope) = mean_bound(state.params, jnp.float32(flat).reshape(3, 2))
        return -float(value), -np.float64(slope).ravel()

    best = scipy.optimize.minimize(to_minimise, np.zeros(6), jac=True, tol=1e-7).x.reshape(3, 2)
    value, (gradient, _) = mean_bound(state.params, jnp.float32(best))
    eta = scipy.special.softmax(best, axis=1).mean(0)
    assert eta.min() > 0.05 and float(info["loss"]) == pytest.approx(-float(value), rel=1e-5)
    np.testing.assert_allclose(info["responsibilities"][:2], eta, atol=2e-3)
    chex.assert_trees_all_close(optax.tree.sub(moved.params, state.params), gradient, atol=1e-3)


def test_the_inputs_likelihood_enters_the_responsibilities_and_the_weights():
    def found(shift):
        learner = cljax.vcbml(LINEAR, optax.sgd(1.0), components=3, test_input_scale=0.5)
        state = two_open(learner)
        inputs = replace(state.extras.inputs, mean=state.extras.inputs.mean.at[1].add(shift))
        state = replace(state, extras=replace(state.extras, inputs=inputs))
        eta = learner.step(KEY, state, trees.take(EPISODES, slice(1)))[1]["responsibilities"]
        weights = learner.predict(KEY, state, QUERIES, support=SUPPORT).weights
        return jnp.log(jnp.array([eta[0] / eta[1], weights[0] / weights[1]])), inputs

    (without, _), (within, inputs) = map(jax.jit(found), (0.0, 0.5))
    votes, fits = 1 / (np.bincount(SUPPORT.y)[SUPPORT.y] + 1), []
    for own in jax.device_get([trees.take(inputs, k) for k in (0, 1)]):
        shape = own.scatter * (1 + 1 / own.count) / (own.freedom + 1)
        fits.append(
            votes @ scipy.stats.multivariate_t(own.mean, shape, own.freedom + 1).logpdf(SUPPORT.x)
        )
    np.testing.assert_allclose(
        within - without, np.array([1, 0.5]) * (fits[0] - fits[1]), rtol=5e-3
    )


def test_scatter_is_the_within_class_share_of_variance_and_moves_the_weights():
    support = replace(SUPPORT, y=jnp.array([0, 0, 2, 2, 2, 0]), mask=jnp.arange(6) < 5)
    scaling = replace(LINEAR, features=lambda key, w, state, x, **_: (x @ w, state))
    learner = cljax.vcbml(scaling, optax.sgd(1.0), components=3, weighting=lambda fit: -fit.scatter)
    state = two_open(learner)
    inverses = []
    for features in np.float64(support.x[:5]) @ np.float64(state.params.mean[:2]):
        within = 2 * features[:2].var(0).sum() + 3 * features[2:].var(0).sum()
        inverses.append(1 / (within / (5 * features.var(0).sum()) + 1e-3))
    found = jax.jit(learner.predict)(KEY, state, QUERIES, support=support)
    np.testing.assert_allclose(found.weights, [*inverses / np.sum(inverses), 0], rtol=1e-4)

    sharp = jax.jit(cljax.sharpened(learner, sharpness=3.0).predict)
    scaled = 3 * (np.array(inverses) - 1)[:, None, None] * found.outputs[:2]
    outputs = sharp(KEY, state, QUERIES, support=support).outputs
    np.testing.assert_allclose(outputs[:2], scaled, rtol=1e-3)
    one_shot = replace(support, mask=jnp.isin(jnp.arange(6), jnp.array([0, 2])))
    plain = jax.jit(learner.predict)(KEY, state, QUERIES, support=one_shot).outputs
    np.testing.assert_allclose(
        sharp(KEY, state, QUERIES, support=one_shot).outputs, 3 * plain, 1e-5
    )


def test_a_component_with_no_share_stays_exactly_as_it_was_under_adam():
    learner = cljax.vcbml(LINEAR, optax.adam(0.1), components=3, prior_period=2)
    state = two_open(learner)
    state = replace(state, params=replace(state.params, mean=state.params.mean.at[1].mul(-50)))
    step = jax.jit(learner.step)
    once, _ = step(KEY, state, EPISODES)
    twice, _ = step(KEY, once, EPISODES)
    chex.assert_trees_all_equal(*(trees.take((s.params, s.opt_state), 1) for s in (state, twice)))
    assert (twice.params.log_variance[0] != state.params.log_variance[0]).all()
    chex.assert_trees_all_equal(once.extras.prior, state.extras.prior)
    chex.assert_trees_all_equal(twice.extras.prior, twice.params)


@pytest.mark.parametrize("room", [True, False])
def test_a_change_makes_posteriors_the_priors_and_hands_the_stream_to_a_copy_or_the_nearest(room):
    def learner(wanted):
        opening = lambda surprise, log_odds: jnp.bool(wanted)  # noqa: E731
        options = {"components": 2 if room else 1, "prior_log_variance": 2.0}
        return cljax.vcbml(LINEAR, optax.sgd(0.1), opening=opening, **options)

    before, _ = jax.jit(learner(False).step)(KEY, learner(False).init(KEY, EPISODES), EPISODES)
    after, info = jax.jit(learner(True).step)(KEY, before, EPISODES)
    prior, heir = after.extras.prior, int(room)
    chex.assert_trees_all_equal(*trees.take((prior, before.params), 0))
    assert (info["components"], info["component"], info["mixture_full"]) == (
        1 + room,
        heir,
        not room,
    )
    np.testing.assert_array_equal(prior.mean[heir], before.params.mean[0])
    assert (prior.log_variance[heir] == 2).all() == room


def test_the_printed_form_follows_equation_13_and_predicts_with_one_component():
    learner = cljax.vcbml_printed(LINEAR, optax.sgd(0.1), components=3, weight_samples=0)
    state, one = learner.init(KEY, EPISODES), trees.take(EPISODES, slice(1))
    wide = replace(state.params, log_variance=jnp.full_like(state.params.mean, -3))
    state = replace(state, params=wide, extras=replace(state.extras, prior=wide))
    moved, info = jax.jit(learner.step)(KEY, state, one)

    def kl_phi(steps):
        shifts = [adapted(w, SUPPORT, steps) - w for w in np.float64(wide.mean)]
        return np.square(shifts).sum((1, 2)) / (2 * np.exp(-3))

    expected_pi = np.array([1 / 2, 1 / 4, 1 / 4])
    eta = scipy.special.softmax(expected_pi - kl_phi(1))
    np.testing.assert_allclose(info["responsibilities"], eta, rtol=1e-4)
    chex.assert_trees_all_equal(moved.extras.prior, moved.params)
    weights = jax.jit(learner.predict)(KEY, state, QUERIES, support=SUPPORT).weights
    np.testing.assert_array_equal(weights, np.eye(3)[np.argmax(expected_pi - kl_phi(3))])


@pytest.mark.parametrize("factory", [cljax.maml, cljax.vcbml])
def test_an_inner_rate_of_0_holds_a_layer(factory):
    model = cljax.Model(
        init=lambda key, x: ({"body": jnp.eye(4), "head": LINEAR.init(key, x)[0]}, {}),
        apply=lambda key, p, state, x, **_: (x @ p["body"] @ p["head"], state),
    )
    options = {"inner_kl_weight": 0.0, "components": 1} if factory is cljax.vcbml else {}
    learner = factory(model, optax.sgd(0.1), inner_rate={"body": 0, "head": 0.1}, **options)
    found = jax.jit(learner.predict)(KEY, learner.init(KEY, EPISODES), QUERIES, support=SUPPORT)
    head = adapted(np.float64(LINEAR.init(KEY, QUERIES)[0]), SUPPORT, 3)
    np.testing.assert_allclose(
        found.probabilities(), scipy.special.softmax(QUERIES @ head, 1), 1e-4
    )
    with pytest.raises(cljax.InputError, match=r"inner_rate\['head'\] must be"):
        factory(model, optax.sgd(0.1), inner_rate={"body": 0, "head": -1})


@pytest.mark.parametrize("factory", [cljax.maml, functools.partial(cljax.vcbml, components=2)])
@pytest.mark.parametrize("transductive", [False, True])
def test_queries_affect_each_other_only_when_transductive(factory, transductive):
    learner = factory(SMALL, optax.sgd(0.1), transductive=transductive)
    state = jax.jit(learner.init)(KEY, EPISODES)
    predict = jax.jit(lambda x: learner.predict(KEY, state, x, support=SUPPORT).probabilities())
    together = predict(QUERIES)
    np.testing.assert_allclose(predict(QUERIES[::-1]), together[::-1], atol=1e-5)
    assert np.allclose(predict(QUERIES[:1]), together[:1], atol=1e-5) != transductive


def returns_to_its_own(result):
    """After A, B, A: B opened a component, A took its own again, and was not forgotten."""
    opened = [(stage["component"], stage["components"]) for stage in result.stages]
    forgetting = result.accuracy[1, 0] - result.accuracy[2, 0]
    strayed = abs(result.state.extras.counts[1] - 2400) / 2400  # B had 2,400 episodes.
    return opened == [(0, 1), (1, 2), (0, 2)] and strayed < 0.03 and forgetting < 0.03


def test_a_new_domain_opens_a_component_and_a_returning_one_reuses_its_own():
    learner = learner_of(cljax.vcbml)
    assert learner.begin_stage is learner.end_stage is cljax.types.no_hook  # It is told nothing.
    assert returns_to_its_own(continual(cljax.vcbml, [A, B, A]))
    forgetful = continual(cljax.maml, [A, B]).accuracy
    assert forgetful[1, 0] - forgetful[2, 0] > 0.25


def test_a_few_hard_episodes_at_the_start_open_nothing():
    stream = data.episode_stream([A], episodes=2400, seed=14, **SIZES)  # Its 29th to 36th are.
    assert cljax.run(learner_of(cljax.vcbml), stream, seed=14).stages[0]["components"] == 1


@pytest.mark.slow
def test_that_holds_in_19_of_20_seeds():
    results = [continual(cljax.vcbml, [A, B, A], seed) for seed in range(20)]
    assert sum(map(returns_to_its_own, results)) >= 19


@pytest.mark.slow
def test_a_domain_that_differs_in_its_labels_alone_opens_a_component():
    def world(name, informative):
        """Every input is standard normal. Only the coordinates that define a class differ."""
        rng, y = np.random.default_rng(informative), np.arange(2000).repeat(10)
        x = rng.normal(size=(len(y), 4))
        x[:, informative] = 0.99 * rng.normal(size=(2000, 2))[y] + 0.14 * x[:, informative]
        return data.dataset(x, y, np.where(y < 1900, "train", "test"), name=name)

    result = continual(cljax.vcbml, [world("a", [0, 1]), world("b", [2, 3])])
    assert result.stages[1]["components"] == 2


@pytest.mark.slow
def test_the_manuals_pitman_yor_prior_has_its_closed_form_and_changes_what_opens():
    page, names = (ROOT / "docs/parts.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(# pitman_yor.py.*?)```", page, re.DOTALL)[1], names)
    prior = names["pitman_yor"]
    chances = np.exp(prior(jnp.array([3.0, 1.0, 0.0]), 2.0, discount=0.5))
    np.testing.assert_allclose(chances[np.array([0, 1, 3])], np.array([2.5, 0.5, 3]) / 6, rtol=1e-3)

    def opened(**options):
        moved = data.dataset(A.x + 1.5, A.y, np.where(A.y < 45, "train", "test"), name="moved")
        stream = data.episode_stream([A, moved], episodes=200, **SIZES)
        learner = cljax.vcbml(LINEAR, optax.adam(1e-2), concentration=1e-30, **options)
        return cljax.run(learner, stream).stages[1]["components"]

    assert (opened(), opened(prior=prior)) == (1, 2)


@pytest.mark.slow
def test_a_full_mixture_says_so_and_carries_on():
    result = continual(cljax.vcbml, [A, B], components=1)
    assert result.stages[1]["mixture_full"] and result.accuracy[2, 1] > result.accuracy[1, 1]


def test_predictions_cannot_depend_on_query_labels():
    learner = cljax.vcbml(LINEAR, optax.sgd(0.1), components=3)
    state, recipe = two_open(learner), jax.tree_util.Partial(lambda stage: learner)
    zero = jnp.int32(0)
    stage, judge = (
        cljax.Stage(index=0, start=0, steps=1, step=0),
        Judge(allowed=np.ones((1, 3), bool)),
    )
    context = programs.Context(recipe=recipe, views=None, seed=zero, stage=stage, judge=judge)
    shared, places = programs.Shared(inputs=A.x, count=2), np.array([[0, 0], [0, 1]])
    plans = data.episode_stream([A], episodes=1, **SIZES).tests[0].plan(0, 2)
    test = jax.jit(programs.test)
    found = []
    for shift in range(3):
        relabelled = replace(plans, query=replace(plans.query, y=(plans.query.y + shift) % 3))
        found.append(test(shared, state, context, relabelled, places))
    chex.assert_trees_all_equal(*(sums["weights"] for sums in found))
    # If each guess stays put, it is right under exactly one of the three labellings.
    np.testing.assert_array_equal(sum(sums["correct"] for sums in found), found[0]["count"])


def test_the_paper_budget_is_the_published_setting():
    values = configs.resolve("vcbml", "four-domains", budget="paper").settings
    published = {"width": 64, "ways": 5, "shots": 5, "queries": 15, "meta_batch": 32}
    published |= {
        "weight_samples": 5,
        "test_samples": 5,
        "components": 6,
        "concentration": 1,
        "test_episodes": 100,
    }
    published |= {"first_order": False, "transductive": True, "optimizer": "adam"}
    published |= {"inner_kl_weight": 8e-5, "outer_support_weight": 1, "log_variance": -10}
    assert published.items() <= values.items() and values["episodes"] == 5000 * 32
    columns = ("inner_steps", "test_steps", "inner_rate", "learning_rate", "nu")
    assert list(zip(*(values[name] for name in columns), strict=True)) == [
        (1, 3, 0.1, 1e-3, 0.05),
        (5, 10, 0.1, 1e-3, 0.005),
        (3, 5, 0.1, 1e-4, 1),
        (3, 5, 0.05, 1e-4, 1),
    ]


@pytest.mark.slow
def test_the_paper_budget_takes_an_adam_step_on_real_data(data_dir):
    """With a meta-batch of 1 for 32, to be quick. `benchmarks.published` takes the whole step."""
    config = configs.resolve("vcbml", "four-domains", budget="paper", given={"meta_batch": 1})
    stream = build_data.stream_of(config, build_data.datasets_of(config, data_dir), 0)
    layout, run = Layout(), building.run_of(config, stream, 0)
    inputs = layout.share(stream.inputs())
    group = Group([replace(run, hooks=False, every_stage=False)], layout, inputs)
    before = group.to_host(group.state)[0].params.mean["head"]["kernel"]
    next(work for work in group.advance(lambda kind: 1) if work[0] == "train")
    moved = np.abs(group.to_host(group.state)[0].params.mean["head"]["kernel"] - before)
    assert group.records[0].failure is None
    assert np.median(moved[0]) == pytest.approx(1e-3, rel=0.01) and not moved[1:].any()


def test_skipping_unlikely_components_changes_nothing_but_the_work():
    states = []
    for vectorize in ("never", "always"):
        options = {"evidence": lambda terms: 10 * terms.labels, "vectorize": vectorize}
        learner = cljax.vcbml(LINEAR, optax.sgd(1.0), components=3, **options)
        start, key = two_open(learner), jax.random.key(1)
        states.append(jax.jit(learner.step)(key, start, episodes(0, 12))[0])
    chex.assert_trees_all_close(*states, rtol=1e-4, atol=1e-5)
    assert all((states[0].params.mean[k] != start.params.mean[k]).any() for k in (0, 1))


@pytest.mark.parametrize(("name", "random"), [("vcbml-delta", True), ("vcbml-map", False)])
def test_the_ablations_keep_their_variances_and_only_map_draws_no_weights(name, random):
    learner = cljax.vcbml(LINEAR, optax.adamw(0.1), components=1, **METHODS[name].variant)
    state, step = learner.init(KEY, EPISODES), jax.jit(learner.step)
    (first, one), (_, other) = (step(jax.random.key(seed), state, EPISODES) for seed in (0, 1))
    np.testing.assert_array_equal(first.params.log_variance, state.params.log_variance)
    assert (first.params.mean != state.params.mean).all() and (
        one["loss"] != other["loss"]
    ) == random


@pytest.mark.parametrize(
    ("method", "published"),
    [
        ("osaka", {"first_order": True, "threshold": 2.5, "modulation": 0.25, "compare": "fast"}),
        ("osml", {"first_order": True}),
        ("bomvi", {"log_variance": -5, "nu": 1, "means": "one", "outer_support_weight": 1}),
        ("protonet", {"metric": "euclidean", "scale": 1}),
        ("anil", {"inner_steps": 5, "test_steps": 10}),
        ("reptile", {"inner_steps": [5, 8, 8, 8], "test_steps": 50}),
    ],
)
def test_the_paper_budget_gives_a_baseline_its_own_published_settings(method, published):
    paper, cpu = (configs.resolve(method, "four-domains", budget=b) for b in ("paper", "cpu"))
    assert paper.settings | published == paper.settings
    assert cpu.settings | published != cpu.settings


def test_variants_outrank_the_paper_budget_whose_settings_follow_their_data_sets():
    def resolved(method, **given):
        return configs.resolve(method, "four-domains", budget="paper", given=given).settings

    assert resolved("vcbml-nor")["nu"] == 1 and resolved("vcbml-map")["weight_samples"] == 0
    assert np.exp(resolved("vcbml-delta")["log_variance"]) == pytest.approx(1e-5)
    assert resolved("vcbml", domains="cifar_fs,omniglot,cifar_fs")["inner_steps"] == [5, 1, 5]
