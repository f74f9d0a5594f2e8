"""The rule for units, through `Schema`."""

import json

import hypothesis
import numpy as np
from hypothesis import strategies as st

from cljax.data import Schema

RNG = np.random.default_rng(0)
X = RNG.normal([5, -300, 0], [0.01, 40, 1], (200, 3))


def fitted(x, schema=None):
    return schema.extend(x, [0] * len(x)) if schema else Schema.fit(x, [0] * len(x))


def test_ordinary_values_are_roughly_standardised_by_a_linear_map():
    z = fitted(X).transform(X)
    assert (abs(z.mean(0)) < 0.6).all() and ((z.std(0) > 0.7) & (z.std(0) < 1.42)).all()
    near = (abs(z) < 3).all(1)
    for feature in range(3):
        assert np.corrcoef(X[near, feature], z[near, feature])[0, 1] > 0.999999


def test_a_wild_cell_moves_no_unit_and_a_lasting_change_widens_only_the_range():
    wild = X.copy()
    wild[3, 1] = 9_999_999
    schema, spoilt = fitted(X), fitted(wild)
    np.testing.assert_array_equal(spoilt.transform(X), schema.transform(X))
    assert spoilt.transform(X)[:, 1].max() < spoilt.transform(wild)[3, 1] < 5

    moved = X + np.array([0, 4000, 0])
    assert np.ptp(schema.transform(moved)[:, 1]) == 0
    later = fitted(moved, schema)
    np.testing.assert_array_equal(later.transform(X), schema.transform(X))
    z = later.transform(moved)[:, 1]
    assert z.max() < 7 and (np.argsort(z) == np.argsort(moved[:, 1])).mean() > 0.9


def test_no_one_row_shows_in_a_schema():
    salaries = {"salary": [*RNG.normal(5e4, 1e4, 199), 71_234.5]}
    others = {"salary": [*salaries["salary"][:-1], 69_000.0]}
    assert Schema.fit(salaries, [0] * 200) == Schema.fit(others, [0] * 200)


CELLS = st.none() | st.floats(-1e30, 1e30) | st.integers(-3, 3)
RECORDS = st.fixed_dictionaries({"a": st.integers(0, 9)}, optional={"b": CELLS, "c": CELLS})


@hypothesis.given(st.lists(st.lists(RECORDS, min_size=1, max_size=8), min_size=2, max_size=4))
def test_later_data_never_change_what_an_early_row_became(calls):
    """Under 32 rows nothing is wild, so every row that was learnt lies within the range."""
    schema = fitted(calls[0])
    first = schema.transform(calls[0])
    for records in calls[1:]:
        schema = fitted(records, schema)
    schema = Schema.from_json(json.loads(json.dumps(schema.to_json(), allow_nan=False)))
    found = schema.transform(calls[0])
    np.testing.assert_array_equal(found[:, : first.shape[1]], first)
    is_new_number = schema.quantities & (np.arange(found.shape[1]) >= first.shape[1])
    assert not found[:, is_new_number].any()
    assert np.isfinite(schema.transform(calls[-1])).all()
