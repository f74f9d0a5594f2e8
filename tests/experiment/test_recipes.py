"""The optimiser's flags, and what methods declare that they need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cljax.experiment import cli
from cljax.model import building
from tests.helpers import results, saved, train

PLUGINS = """
import cljax, jax, jax.numpy as jnp, optax

@cljax.method("stream", optimizer=False, one_pass=True)
def counting(classes, *, momentum=0.5):
    def step(key, state, batch):
        counts = state.params.at[batch.y].add(momentum * batch.mask)
        return cljax.State(params=counts, model_state={}, opt_state=()), {"loss": 0.0}

    return cljax.Learner(
        init=lambda key, _: cljax.State(params=jnp.zeros(classes), model_state={}, opt_state=()),
        step=step,
        predict=lambda key, state, x, support=None: cljax.Prediction(
            outputs=jnp.tile(state.params, (1, len(x), 1)), weights=jnp.ones(1)
        ),
    )

def moving(model, optimizer, *, momentum=0.5, alpha=16):
    def step(key, state, batch):
        updates, _ = optimizer.update(jax.tree.map(jnp.ones_like, state.params), state.opt_state)
        return state, {"loss": 0.0, "rate": -jax.tree.leaves(updates)[0][0]}

    base = cljax.sgd(model, optimizer)
    return cljax.Learner(init=base.init, step=step, predict=base.predict)

def warming(rate, stage):
    return optax.sgd(rate * (stage.start + stage.step) / stage.steps)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "parts.py").write_text(PLUGINS)
    np.savez(folder / "few.npz", x=np.arange(100.0)[:, None], y=np.arange(100) % 2)
    return folder


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--schedule cosine", np.tile(1 + np.cos(np.pi * np.arange(10) / 10), 2) / 2),
        ("--schedule step", np.tile([1] * 7 + [0.1] * 2 + [0.01], 2)),
        ("--optimizer {}/parts.py:warming", np.arange(20) / 10),
    ],
)
def test_the_rate_follows_its_schedule_within_each_stage(home, tmp_path, flags, expected):
    rows, data = [], f"--data {home}/few.npz {home}/few.npz --batch-size 8 --epochs 1 --width 1"
    command = (
        f"--method {home}/parts.py:moving {data} --optimizer sgd --learning-rate 2 --out {tmp_path}"
    )
    assert cli.main(f"{command} {flags.format(home)}".split(), callback=rows.append) == 0
    rates = [row["rate"] for row in rows if "rate" in row]
    np.testing.assert_allclose(rates, 2 * expected, atol=1e-5)
    assert not any("trace" in name for name in saved(tmp_path)[1])  # That momentum is the method's.


def test_clipping_decay_and_momentum_come_in_pytorchs_order():
    values = {"learning_rate": 0.1, "clip": 1.0, "weight_decay": 0.5, "momentum": 0.9}
    optimizer = building._optimizer("sgd", "constant", None, values)
    weights, gradient, velocity = jnp.array([2.0, 0.0]), np.array([3.0, 4.0]), 0
    state = optimizer.init(weights)
    for _ in range(2):
        updates, state = optimizer.update(jax.device_put(gradient), state, weights)
        velocity = 0.9 * velocity + gradient / 5 + 0.5 * weights
        np.testing.assert_allclose(updates, -0.1 * velocity, rtol=1e-6)


def test_a_method_without_an_optimiser_gets_its_classes_and_one_pass(home, tmp_path, capsys):
    flags = ("--method", f"{home}/parts.py:counting", "--data", home / "few.npz")
    assert train(tmp_path / "a", *flags, "--momentum", 2) == 0
    assert saved(tmp_path / "a")[1]["params"].tolist() == [80, 80]
    assert not {"optimizer", "network", "epochs"} & results(tmp_path / "a")["config"].keys()
    assert train(tmp_path / "b", *flags, "--learning-rate", 1) == 2
    assert "'--learning-rate' is not a flag" in capsys.readouterr().err
