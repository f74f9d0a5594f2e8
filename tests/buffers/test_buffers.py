from collections import Counter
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


def test_slots_are_those_of_the_sample():
    memory = ring_add(empty(9), items(range(10, 17)))
    (drawn, mask), (slots, same) = (
        draw(KEY, memory, size=8, draws=2) for draw in (buffers.sample, buffers.sample_slots)
    )
    assert (drawn["y"] == 10 + slots).all() and (mask == same).all() and mask.sum() == 14


def labelled(labels, first=0):
    return items(labels) | {"x": items(range(first, first + len(labels)))["x"]}


def held(memory):
    """Each example's identity and label."""
    x, y, arrival = jax.device_get((memory.data["x"], memory.data["y"], memory.arrival))
    assert (arrival >= 0).tolist() == [slot < int(memory.size) for slot in range(len(y))]
    return list(zip(x[arrival >= 0, 0].tolist(), y[arrival >= 0].tolist(), strict=True))


def lists(elements, size):
    return st.lists(elements, min_size=size, max_size=size)


removable = partial(empty, make=partial(buffers.empty, removable=True))
append, remove, trim = map(jax.jit, (buffers.append, buffers.remove, buffers.trim))
balanced_add = jax.jit(partial(buffers.balanced_add, classes=4))


@given(
    lists(st.tuples(lists(st.integers(0, 2), 5), lists(st.booleans(), 12), st.integers(0, 4)), 3)
)
def test_appending_removing_and_trimming_match_a_python_list(rounds):
    memory, expected = removable(7), []
    for turn, (labels, flags, quota) in enumerate(rounds):
        memory = append(memory, labelled(labels, 5 * turn), np.array(flags[:5]))
        expected = (
            expected + [e for e, f in zip(enumerate(labels, 5 * turn), flags, strict=False) if f]
        )[:7]
        assert held(memory) == expected
        memory = remove(memory, np.array(flags[5:]))
        expected = [e for e, flag in zip(expected, flags[5:], strict=False) if not flag]
        assert held(memory) == expected
        quotas = np.array([quota, 1, 3] if turn else [quota] * 3)
        memory = trim(memory, quotas if turn else quota)
        labels = [y for _, y in expected]
        expected = [(x, y) for i, (x, y) in enumerate(expected) if labels[:i].count(y) < quotas[y]]
        assert held(memory) == expected


def test_after_a_removal_draws_miss_what_went_and_a_reservoir_refills():
    memory = append(removable(4), items(range(6)))
    memory = remove(memory, memory.data["y"] % 2 == 0)
    drawn, mask = buffers.sample(KEY, memory, size=4)
    assert sorted(drawn["y"][mask].tolist()) == [1, 3]
    assert reservoir_add(KEY, memory, items([8, 9])).data["y"].tolist() == [1, 3, 8, 9]


@given(st.sampled_from([3, 7]), lists(st.tuples(st.integers(0, 3), st.booleans()), 20))
def test_a_balanced_insert_follows_gdumbs_rule_and_equals_its_examples_one_by_one(capacity, offers):
    single, (labels, mask) = empty(capacity), map(np.array, zip(*offers, strict=True))
    for index in np.flatnonzero(mask):
        before, label = held(single), labels[index]
        single = balanced_add(KEY, single, labelled([label], index))
        counts, after = Counter(y for _, y in before), held(single)
        if len(before) < capacity:
            assert after == [*before, (index, label)]
        elif counts[label] < capacity / len({*counts, label}):
            ((_, lost),) = set(before) - set(after)
            assert (index, label) in after and counts[lost] == max(counts.values())
        else:
            assert after == before
    chex.assert_trees_all_equal(balanced_add(KEY, empty(capacity), labelled(labels), mask), single)


def test_a_balanced_insert_evicts_uniformly_and_levels_a_skewed_stream():
    memory = append(empty(5), labelled([0, 1, 2, 1, 0]))
    kept = jax.vmap(lambda key: balanced_add(key, memory, labelled([3])))(KEYS).data["y"]
    evicted = (kept == 3).sum(0)
    assert evicted[2] == 0 and uniform(np.delete(evicted, 2))
    memory = balanced_add(KEY, empty(6), labelled([0] * 12 + [1] * 6 + [2] * 2))
    assert np.bincount(memory.data["y"]).tolist() == [2, 2, 2]


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="removable=True"):
        buffers.trim(empty(2), 1)
    with pytest.raises(TypeError, match="not removable"):
        buffers.ring_add(removable(2), items([0]))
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
