from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from cljax import InputError, buffers
from tests.helpers import KEY

KEYS = jax.random.split(KEY, 4000)
reservoir_add, ring_add = jax.jit(buffers.reservoir_add), jax.jit(buffers.ring_add)


def items(ids):
    ids = jnp.asarray(ids, jnp.int32)
    return {"x": jnp.stack([ids, ids], 1) * 1.0, "y": ids}


def empty(capacity, make=buffers.empty):
    return make({"x": jnp.zeros(2), "y": jnp.int32(0)}, capacity=capacity)


def uniform(counts):
    return scipy.stats.chisquare(counts).pvalue > 1e-3


@given(
    st.sampled_from([1, 5]), st.lists(st.booleans(), min_size=12, max_size=12), st.integers(0, 9)
)
def test_a_batch_equals_its_examples_one_by_one(capacity, mask, seed):
    key, single = jax.random.key(seed), empty(capacity)
    for index in np.flatnonzero(mask):
        single = reservoir_add(key, single, items([index]))
    whole = reservoir_add(key, empty(capacity), items(range(12)), jnp.array(mask))
    chex.assert_trees_all_equal(whole, single)


@given(st.lists(st.booleans(), min_size=16, max_size=16))
def test_a_ring_matches_a_python_list(mask):
    ring = empty(3)
    for half in (slice(8), slice(8, 16)):
        ring = ring_add(ring, items(np.arange(16)[half]), jnp.array(mask[half]))
    expected = [0, 0, 0]
    for number, index in enumerate(np.flatnonzero(mask)):
        expected[number % 3] = index
    assert ring.data["y"].tolist() == expected
    assert ring.seen == sum(mask)


def test_with_one_slot_every_leaf_has_the_same_winner_and_each_wins_equally():
    kept = jax.vmap(lambda key: reservoir_add(key, empty(1), items(range(8))))(KEYS)
    np.testing.assert_array_equal(kept.data["x"][:, 0, 1], kept.data["y"][:, 0])
    assert uniform(np.bincount(kept.data["y"][:, 0], minlength=8))


def test_a_reservoir_is_uniform_over_two_stages():
    def fill(key):
        first, second = jax.random.split(key)
        memory = reservoir_add(first, empty(20), items(range(100)))
        return reservoir_add(second, memory, items(range(100, 200))).data["y"]

    kept = np.asarray(jax.vmap(fill)(KEYS[:1000]))
    assert (kept < 100).sum(1).mean() == pytest.approx(10, abs=0.25)
    assert uniform(np.bincount(kept.ravel(), minlength=200))


@pytest.mark.parametrize("count", [4, 5, 6, 12])
def test_size_and_count_seen(count):
    memory = reservoir_add(KEY, empty(5), items(range(count)))
    assert (memory.size, memory.seen) == (min(count, 5), count)
    assert len(set(memory.data["y"][: memory.size].tolist())) == min(count, 5)


def test_side_data_follow_their_examples_across_the_edge_of_capacity():
    def fill(key):
        return reservoir_add(key, reservoir_add(key, empty(4), items([0, 1, 2])), items([3, 4, 5]))

    kept = jax.vmap(fill)(KEYS[:100])
    np.testing.assert_array_equal(kept.data["x"][..., 0], kept.data["y"])
    np.testing.assert_array_equal(kept.arrival, kept.data["y"])


def test_samples_are_masked_where_the_buffer_runs_out():
    assert not buffers.sample(KEY, empty(5), size=8)[1].any()
    drawn, mask = buffers.sample(KEY, ring_add(empty(5), items([7])), size=8)
    assert drawn["y"][mask].tolist() == [7]


@pytest.mark.parametrize("held", [2, 3, 7, 16, 50])
def test_draws_are_uniform_over_ordered_pairs_without_replacement(held):
    memory = ring_add(empty(64), items(range(held)))
    drawn = np.asarray(buffers.sample(KEY, memory, size=2, draws=40_000)[0]["y"]).reshape(-1, 2)
    pairs = np.bincount(drawn[:, 0] * held + drawn[:, 1], minlength=held**2).reshape(held, held)
    assert not pairs.diagonal().any()
    assert uniform(pairs[~np.eye(held, dtype=bool)])


def test_a_full_draw_is_a_permutation():
    drawn, _ = buffers.sample(KEY, ring_add(empty(999), items(range(999))), size=999)
    assert sorted(drawn["y"].tolist()) == list(range(999))


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="capacity"):
        empty(0)
    with pytest.raises(AssertionError, match="shape"):
        buffers.ring_add(empty(2), {"x": jnp.zeros((1, 3)), "y": jnp.zeros(1, int)})
    with pytest.raises(TypeError, match="cannot hold"):
        buffers.ring_add(empty(2), {"x": jnp.zeros((1, 2)), "y": jnp.zeros(1)})


def test_a_scored_buffer_fills_and_then_ignores_ordinary_batches():
    add = partial(buffers.scored_add, scores=jnp.zeros(3))
    memory = add(KEY, empty(4, buffers.scored_empty), items([0, 1, 2]), batch_score=0.25)
    memory = add(KEY, memory, items([3, 4, 5]), batch_score=1.5)
    assert memory.data["y"].tolist() == [0, 1, 2, 3]
    assert memory.scores.tolist() == [0.25, 0.25, 0.25, 1.5]


def test_a_scored_buffer_replaces_with_the_stated_probabilities():
    memory = replace(ring_add(empty(2), items([0, 1])), scores=jnp.array([0.5, 1.5]))
    offer = {"batch_score": 0.9, "scores": jnp.array([0.5])}
    kept = jax.vmap(lambda key: buffers.scored_add(key, memory, items([9]), **offer))(KEYS)
    replaced = kept.data["y"] == 9
    np.testing.assert_allclose(replaced.mean(0), [0.25 * 0.5, 0.75 * 0.75], atol=0.025)
    np.testing.assert_array_equal(kept.scores, np.where(replaced, 0.5, [0.5, 1.5]))


def test_a_scored_batch_equals_its_examples_one_by_one():
    scores, add = jnp.linspace(0.1, 0.9, 9), jax.jit(partial(buffers.scored_add, batch_score=0.5))
    single = empty(3, buffers.scored_empty)
    whole = add(KEY, single, items(range(9)), scores=scores)
    for index in range(9):
        single = add(KEY, single, items([index]), scores=scores[index : index + 1])
    chex.assert_trees_all_equal(whole, single)
    assert whole.data["y"].max() > 2
