"""The order of rows and of classes, the names of domains, and domains that are only tested."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cljax import InputError, data
from cljax.data import prequential

X = np.random.default_rng(0).normal(1000, 3, (23, 2))
Y = np.array([0, 1, 1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 0, 0])
SERIES = data.load((X, Y), ordered=True)


@pytest.mark.parametrize("pieces", [1, 3])
def test_a_given_stream_shows_every_row_in_its_order(pieces):
    stream = data.batch_stream([data.whole(SERIES)], batch_size=4, order="given", pieces=pieces)
    plans = [feed.plan(0, feed.steps) for feed in stream.stages]
    assert np.concatenate([plan.x[plan.mask][:, 0] for plan in plans]).tolist() == list(range(23))


def test_the_references_look_only_back_and_only_at_first_showings():
    stream = data.batch_stream([data.whole(SERIES)] * 2, batch_size=4, order="given", epochs=2)
    y, found = prequential.references(stream)
    assert y.tolist() == Y.tolist() and found["last_label"].tolist() == [-1, *Y[:-1]]
    share = pd.Series(Y).expanding().mean().shift()
    clear = share.notna() & (share != 0.5)
    assert (found["majority"][clear] == (share[clear] > 0.5)).all()


def test_groups_take_their_classes_names():
    source = data.dataset(np.zeros((20, 2, 2)), [1, 2, 3, 10] * 5)
    domains = data.split(source, count=2)
    assert [domain.name for domain in domains] == ["classes 1 and 2", "classes 3 and 10"]
    stream = data.batch_stream(domains, batch_size=2, held_out="classes 3 and 10")
    assert stream.trained.tolist() == [[True, False]]
    turned = data.rotated(domains[1], angles=[0, 90])
    assert (
        len(data.batch_stream(turned, batch_size=2, held_out="classes 3 and 10, 90°").stages) == 1
    )


def test_a_first_group_of_its_own_size_in_icarls_order():
    source = data.dataset(np.zeros(200), np.arange(200) // 2)
    groups = data.split(source, count=10, order=1993)
    assert set(groups[0].classes) == {68, 56, 78, 8, 23, 84, 90, 65, 74, 76}
    groups = data.split(source, count=6, first=50, order="random", seed=1)
    assert [len(group.classes) for group in groups] == [50, 10, 10, 10, 10, 10]
    assert sorted(label for group in groups for label in group.classes) == list(range(100))
    with pytest.raises(InputError, match="too few for 3 groups, with 99"):
        data.split(source, count=3, first=99)


def test_a_held_out_domain_needs_only_test_examples():
    new = data.dataset(np.zeros(40), np.arange(40) // 4, name="new", split_by="class", ways=2)
    kept = replace(new, name="kept", split=np.full(40, 2, np.int8))
    sizes = {"episodes": 1, "shots": 1, "queries": 1, "test_queries": 1}
    for stream in (
        data.batch_stream([data.whole(kept), data.whole(new)], batch_size=2, held_out="kept"),
        data.episode_stream([kept, new], ways=2, held_out=["kept"], **sizes),
    ):
        assert stream.domains == ("kept", "new") and stream.trained.tolist() == [[False, True]]
    with pytest.raises(InputError, match="at least 2 ways"):
        data.episode_stream([new], ways=1, **sizes)
