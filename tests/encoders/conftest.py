import numpy as np
import pytest

from cljax import encoders
from tests.encoders import tiny


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return encoders.load(tiny.write_vit(tmp_path_factory.mktemp("vit")))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return encoders.load(tiny.write_bert(tmp_path_factory.mktemp("bert"), max_tokens=100))


@pytest.fixture
def images():
    return np.random.default_rng(0).integers(0, 256, (4, 24, 30, 3), np.uint8)
