"""A short run of each family of methods on real data. Each floor is about 3 points below it.

Products at the default precision round their factors to bfloat16 here, as they do on a TPU.
"""

import pytest

from tests.helpers import finish, results, start

MNIST = "--benchmark split-mnist --examples 10000"
OMNIGLOT = "--benchmark four-domains --domains omniglot --episodes 200 --width 16"
BANK = "--benchmark split-banking77 --examples 3000"
FLOORS = {
    f"--method derpp {MNIST}": 0.84,
    "--method er-ace --benchmark split-mnist": 0.865,
    "--method si --benchmark permuted-mnist --stages 5 --examples 10000": 0.81,
    "--method quantile-plus --benchmark rotated-mnist --examples 10000": 0.785,
    f"--method ranpac {BANK} --random-features 2000": 0.875,
    f"--method vcbml {OMNIGLOT}": 0.66,
    f"--method routed {OMNIGLOT}": 0.895,
}


@pytest.mark.parametrize("flags", FLOORS, ids=lambda flags: flags.split()[1])
def test_accuracy_stays_above_its_floor(flags, data_dir, with_hub, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_DEFAULT_MATMUL_PRECISION")
    places = "--data-dir", data_dir, "--out", tmp_path
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    finish(start(*flags.split(), *places, module="tests.as_a_tpu", optimised=True))
    assert results(tmp_path)["metrics"]["average_accuracy"]["mean"] > FLOORS[flags]
