"""Class-incremental protocols, and the recipe of Split CIFAR-100."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cljax
from cljax import data, networks
from cljax.experiment import cli
from cljax.model import staging
from cljax.types import EVALUATE, TRAIN
from tests.helpers import KEY, results, saved, toy_images, train

TOY = toy_images(classes=10, train=20)


def shown(stream):
    """For each stage, the rows and the labels that it trains on."""
    plans = [stage.plan(0, stage.steps) for stage in stream.stages]
    return [(plan.x[..., 0][plan.mask], plan.y[plan.mask]) for plan in plans]


def test_b50_inc10_in_the_order_1993():
    hundred = toy_images(classes=100, train=1, test=1)
    groups = data.split(hundred, count=6, first=50, order=1993)
    assert [len(group.classes) for group in groups] == [50, 10, 10, 10, 10, 10]
    assert [g.classes for g in data.split(hundred, count=100, order=1993)[:5]] == [
        (68,), (56,), (78,), (8,), (23,)
    ]  # fmt: skip


@given(st.integers(2, 5), st.sampled_from([0.1, 0.3, 0.5]), st.integers(0, 99))
def test_a_blurry_stream_deals_a_share_evenly_and_shows_each_example_once(count, blur, seed):
    domains = data.split(TOY, count=count)
    stages = shown(data.batch_stream(domains, batch_size=7, blur=blur, seed=seed))
    assert sorted(np.concatenate([rows for rows, _ in stages])) == list(range(200))
    for index, domain in enumerate(domains):
        counts = [np.isin(labels, domain.classes).sum() for _, labels in stages]
        assert counts.pop(index) == round((1 - blur) * 20 * len(domain.classes))
        assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("order", ["sequential", "shuffled"])
def test_later_stages_have_the_same_few_shots_in_every_epoch(order):
    def rows(seed):
        options = {"later_shots": 3, "epochs": 2, "order": order, "seed": seed}
        stream = data.batch_stream(data.split(TOY, count=3, first=6), batch_size=4, **options)
        return np.unique(np.concatenate([rows for rows, _ in shown(stream)]), return_counts=True)

    (kept, times), other = rows(0), rows(1)[0]
    assert np.bincount(TOY.y[kept]).tolist() == [20] * 6 + [3] * 4 and set(times) == {2}
    assert kept.tolist() != other.tolist()


@pytest.mark.parametrize(("last", "sizes"), [("short", [32, 32, 32, 4]), ("even", [25] * 4)])
def test_the_last_batch(last, sizes):
    stream = data.batch_stream(data.split(TOY, count=2), batch_size=32, epochs=2, last_batch=last)
    feed = stream.stages[0]
    assert feed.plan(0, 8).mask.sum(1).tolist() == sizes * 2
    assert feed.fresh(0, 8).sum(1).tolist() == sizes + [0] * 4
    assert len(set(shown(stream)[0][0][:100])) == 100


def test_a_users_table_takes_a_whole_protocol_and_reruns_from_its_folder(tmp_path):
    y = np.arange(240) % 6
    np.savez(
        tmp_path / "a.npz", x=np.random.default_rng(0).normal(size=(240, 6)) + 5 * np.eye(6)[y], y=y
    )
    flags = "--scenario splits --stages 2 --first-classes 4 --class-order 1993 --later-shots 5 "
    flags += "--memory-per-class 4 --held-out-parts 2 --epochs 20 --width 16 --learning-rate 0.01"
    assert (
        train(tmp_path / "a", "--method", "bic", "--data", tmp_path / "a.npz", *flags.split()) == 0
    )
    found, state = results(tmp_path / "a"), saved(tmp_path / "a")[1]
    assert found["config"]["memory_size"] == 24 and found["steps"] == 20 * (4 + 1)
    assert np.bincount(state["memory.data.y"]).tolist() == [4] * 6
    assert found["metrics"]["example_accuracy"]["mean"] > 0.8
    other, _ = cli.parse(["--config", str(tmp_path / "a"), "--method", "er", "--memory-size", "9"])
    assert (other.settings["memory_size"], other.settings["memory_per_class"]) == (9, 0)
    assert other.settings["later_shots"] == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("er --memory-size 9 --memory-per-class 2", "not both"),
        ("lwf --memory-per-class 2", "not a flag of lwf"),
        ("er --blur 0.1 --order blended", "takes no --order blended"),
        ("er --init he", "--init is for --network resnet18"),
        ("er --normalize cifar100 --budget smoke", "needs colour images"),
        ("icarl --memory-size 9 --budget smoke", "cannot hold each of 10 classes"),
    ],
)
def test_a_protocol_that_cannot_be_is_refused(flags, message, tmp_path, capsys):
    assert train(tmp_path, "--method", *flags.split()) == 2
    assert message in capsys.readouterr().err


def test_the_paper_budget_of_split_cifar100_is_mammoths_recipe():
    def settings(flags):
        return cli.parse(f"--benchmark split-cifar100 --budget paper --method {flags}".split())[
            0
        ].settings

    shared = {"epochs": 50, "schedule": "step", "normalize": "cifar100", "init": "pytorch"}
    for method, own in {
        "er": {"learning_rate": 0.1, "width": 64},
        "der": {"learning_rate": 0.03, "logit_weight": 0.3, "passes": "separate"},
        "derpp": {"learning_rate": 0.03, "logit_weight": 0.1, "label_weight": 0.5},
        "er-ace": {"passes": "separate", "first_stage": "plain"},
        "icarl --network resnet32": {"learning_rate": 0.3, "width": 16},
    }.items():
        assert settings(method).items() >= (shared | own).items()
    assert settings("gdumb")["schedule"] == "cosine"
    assert settings("er --encoder some/encoder")["learning_rate"] == 1e-3


def test_a_users_settings_may_have_the_names_of_newer_flags(tmp_path):
    (tmp_path / "old.py").write_text(
        "def old(model, optimizer, *, memory_size=9, memory_per_class=2, passes=3, init=0.1): ..."
    )
    flags = f"--method {tmp_path}/old.py:old --benchmark split-cifar100 --budget paper"
    config, _ = cli.parse(f"{flags} --memory-size 7 --memory-per-class 5".split())
    own = {"memory_size": 7, "memory_per_class": 5, "passes": 3, "init": 0.1}
    assert staging.fitted(config, [TOY]).settings.items() >= own.items()


def test_a_file_of_flags_may_give_the_class_order_as_a_number(tmp_path):
    (tmp_path / "a.toml").write_text('method = "wa"\nbenchmark = "split-mnist"\nclass-order = 1993')
    assert cli.parse(["--config", str(tmp_path / "a.toml")])[0].settings["class_order"] == "1993"
    with pytest.raises(ValueError, match="give --config the folder of a single run"):
        cli.parse(["--config", str(tmp_path)])


def test_padding_is_normalised_as_black_is():
    bare = cljax.Model(init=None, apply=lambda key, params, state, x, **_: (x, state))
    model = networks.with_normalisation(bare, [0.5, 0.4, 0.2], [0.25, 0.2, 0.1])
    model, white = (
        networks.with_augmentation(model, networks.crop_and_flip),
        np.full((9, 8, 8, 3), 255, np.uint8),
    )
    shifted, plain = (model.apply(KEY, {}, {}, white, mode=mode)[0] for mode in (TRAIN, EVALUATE))
    np.testing.assert_allclose(shifted.min((0, 1, 2)), -2, rtol=1e-6)
    np.testing.assert_allclose(plain.min((0, 1, 2)), [2, 3, 8], rtol=1e-6)


@pytest.mark.slow
def test_resnet32_equals_the_same_network_in_pytorch():
    torch = pytest.importorskip("torch")
    f = torch.nn.functional
    model = networks.resnet32(10, width=4, init="pytorch")
    x = np.random.default_rng(0).normal(size=(4, 16, 16, 3)).astype(np.float32)
    params, state = jax.jit(model.init)(KEY, x)
    wide = np.array(params["Conv_30"]["kernel"])
    assert wide.var() * 9 * 16 == pytest.approx(1 / 3, rel=0.1)
    kernels = (
        torch.tensor(np.array(params[f"Conv_{i}"]["kernel"])).permute(3, 2, 0, 1) for i in range(31)
    )

    def layer(x, stride=1):
        return f.batch_norm(f.conv2d(x, next(kernels), None, stride, 1), None, None, training=True)

    h = f.relu(layer(torch.tensor(x).permute(0, 3, 1, 2)))
    for group, block in np.ndindex(3, 5):
        halves = group > 0 and block == 0
        shortcut = torch.cat([h[..., ::2, ::2], 0 * h[..., ::2, ::2]], 1) if halves else h
        h = f.relu(layer(f.relu(layer(h, 1 + halves))) + shortcut)
    found, _ = jax.jit(lambda: model.apply(KEY, params, state, x, mode=TRAIN))()
    np.testing.assert_allclose(found, h.mean((2, 3)).numpy() @ params["head"]["kernel"], atol=1e-4)
