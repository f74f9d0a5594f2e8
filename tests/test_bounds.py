import math

import pytest

from cljax import InputError, bounds

CONSTANTS = {"environments": 3, "batch_size": 400, "lipschitz": 2.0, "convexity": 4.0}


def test_theorem_1_by_hand():
    bound = bounds.memorisation_bound(**CONSTANTS, epsilon=0.7, distance=0.01)
    assert bound.probability == pytest.approx(1 - 48 / (1600 * (0.7 - 0.2)))
    assert not bound.vacuous


@pytest.mark.parametrize("epsilon", [0.1, 0.2, 0.21])
def test_theorem_1_is_vacuous_where_its_bracket_or_its_value_is_not_positive(epsilon):
    bound = bounds.memorisation_bound(**CONSTANTS, epsilon=epsilon, distance=0.01)
    assert bound.vacuous and bound.probability == 0


def test_proposition_1_by_hand():
    bound = bounds.generalisation_bound(environments=320, epsilon=0.5, covering_number=10)
    assert bound.probability == pytest.approx(10 * math.exp(-5)) and not bound.vacuous
    bound = bounds.generalisation_bound(environments=32, epsilon=0.5, covering_number=10)
    assert bound.vacuous and bound.probability == 1


def test_constants_must_be_positive():
    with pytest.raises(InputError, match="epsilon"):
        bounds.memorisation_bound(**CONSTANTS, epsilon=0)
