"""Users' arrays and npz files, the size limits, and streaming from the host."""

import io
import types
import zipfile

import chex
import flax.linen as nn
import numpy as np
import optax
import pytest
from PIL import Image

import cljax
from cljax import InputError, data
from cljax.data import hosting, limits
from tests.helpers import KEY

X = np.random.default_rng(0).integers(0, 256, (60, 6, 5, 1), np.uint8)
Y = np.arange(60) % 12
CLEAN = data.dataset(X, Y)


def same(found, expected=CLEAN):
    assert found.summary["sha256"] == expected.summary["sha256"]


@pytest.mark.parametrize(
    "x",
    [
        X[..., 0],
        X.transpose(0, 3, 1, 2),
        X / 255,
        X.astype("f4"),
        X.astype(">i8"),
        list(X),
        np.asfortranarray(X),
    ],
    ids=["no channel", "channel first", "0 to 1", "floats", "integers", "list", "by column"],
)
def test_images_read_the_same_however_they_are_kept(x, tmp_path):
    same(data.dataset(x, Y))
    np.savez_compressed(tmp_path / "a.npz", X=x, Y=Y)
    same(data.load(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    "y",
    [
        Y * 7 - 3,
        Y.astype(str),
        Y.astype("S"),
        Y * 1.0,
        Y[:, None],
        np.eye(12)[Y],
        Y.astype(object),
        [f" {n} " for n in Y],
    ],
)
def test_labels_read_the_same_however_they_are_kept(y):
    same(data.dataset(X, y))


def test_rows_sorted_by_class_get_the_same_split_and_shuffled_batches():
    order = np.argsort(Y, kind="stable")
    found = data.dataset(X[order], Y[order])
    assert (found.split == CLEAN.split[order]).all()
    feed = data.batch_stream([data.whole(found)], batch_size=12).stages[0]
    assert len(set(feed.plan(0, 1).y[0])) > 5


def test_other_floats_are_left_alone():
    x = np.float32(X / 100 - 1)
    np.testing.assert_array_equal(data.dataset(x, Y).x, x)
    assert data.dataset(X[..., 0] * 1.0, Y, images=False).x.shape == (60, 6, 5)


def test_a_split_is_made_by_its_seed_only_if_the_given_one_does_not_suit():
    assert np.bincount(CLEAN.y[CLEAN.split == 2]).tolist() == [1] * 12
    assert (data.dataset(X, Y, split_seed=1).split != CLEAN.split).any()
    official = np.repeat(["Train", "valid"], [48, 12])
    kept = data.dataset(X, Y, official, split_by="example")
    assert kept.split.tolist() == [0] * 48 + [2] * 12 and kept.split_made is None
    pooled = data.dataset(X, Y, official, split_by="class", ways=3)
    classes = [set(pooled.y[pooled.split == split]) for split in range(3)]
    assert list(map(len, classes)) == [6, 3, 3] and len(set.union(*classes)) == 12
    assert pooled.summary["split_made"] == "by class, with seed 0"


def test_an_npz_may_hold_its_own_split(tmp_path):
    np.savez(tmp_path / "keras.npz", x_test=X[48:], y_test=Y[48:], x_train=X[:48], y_train=Y[:48])
    same(data.load(tmp_path / "keras.npz"), data.dataset(X, Y, ["train"] * 48 + ["test"] * 12))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[1:]}, r"inputs \(60, 6, 5, 1\), labels \(59,\)"),
        ({"x": np.where(np.arange(60)[:, None] == 41, np.nan, 1), "y": Y}, "row 41 of .*bad.npz"),
        ({"x": X, "y": Y / 2}, "row 1 .* ask for regression"),
        ({"x": X, "y": np.arange(60)}, "no two examples"),
        ({"x": X, "y": Y.astype(object)}, "only unpickling"),
        ({"x": X, "y": np.full((60, 3), 2)}, "no single label"),
        ({"pictures": X, "y": Y}, "it holds pictures, y"),
        ({"x": X, "y": Y, "split": ["tarin"] * 60}, "a split other than"),
    ],
)
def test_a_bad_npz_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=message):
        data.load(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((10**9, 1), "limit of 100,000,000"),
        ((2, 10**8), "limit of 16,777,216"),
        ((10**8, 10**7), "its header says"),
    ],
)
def test_a_header_past_the_limits_is_refused_before_any_allocation(shape, message, tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            archive.writestr(name, header.getvalue())
    with pytest.raises(InputError, match=message):
        data.load(tmp_path / "huge.npz")


@pytest.mark.parametrize("first", ["u1", "u2"])
def test_stages_share_one_scale(first, tmp_path):
    bright = X.astype("u2")
    bright[0, 0, 0] = 300
    np.savez(tmp_path / "a.npz", x=X.astype(first), y=Y)
    np.savez(tmp_path / "b.npz", x=bright, y=Y)
    schema, (a, b) = data.read([tmp_path / "a.npz", tmp_path / "b.npz"])
    assert (a.x == X).all() and (b.x == bright).all() and a.x.dtype == b.x.dtype == np.float32
    np.testing.assert_array_equal(data.read(tmp_path / "a.npz", schema=schema)[1][0].x, a.x)


def test_a_dark_stage_is_not_stretched_to_white():
    dark = (X > 128).astype(int)
    schema, sets = data.read([(X.astype(int), Y), (dark, Y)])
    assert sets[1].x.max() == schema.inputs(dark).max() == 1


def test_unix_times_in_an_array_stay_apart():
    x = np.stack([1_700_000_000 + np.arange(60), Y], axis=1)
    schema, [found] = data.read((x, Y))
    assert found.x[:, 0].tolist() == list(range(60)) and schema.inputs(x[7]).tolist() == [[7, 7]]
    with pytest.warns(UserWarning, match="feature 0"):
        data.dataset(x, Y)


def test_ids_stay_integers_and_train_an_embedding(tmp_path):
    class Bag(nn.Module):
        @nn.compact
        def __call__(self, ids):
            return nn.Embed(12, 12)(ids).mean(1)

    ids = np.stack([Y, Y], axis=1)
    np.savez(tmp_path / "a.npz", input_ids=ids, labels=Y)
    found = data.dataset(ids.astype(np.int32), Y)
    for other in (data.load(tmp_path / "a.npz"), data.load((ids, Y), inputs="ids")):
        same(other, found)
    stream = data.batch_stream([data.whole(found)], batch_size=48, epochs=5)
    assert (
        cljax.run(
            cljax.sgd(cljax.networks.as_model(Bag(), found.x[:2]), optax.sgd(30.0)), stream
        ).scores[-1, 0]
        == 1
    )
    with pytest.raises(InputError, match=r"row 1 .* not a whole number"):
        data.dataset(ids / 2, Y, ids=True)


def test_sequences_keep_their_shape(tmp_path):
    x = X[..., 0].astype(float)
    np.savez(tmp_path / "a.npz", x=x, y=Y)
    assert "--inputs" in data.survey(tmp_path / "a.npz").describe()
    schema, [found] = data.read(tmp_path / "a.npz", inputs="sequences")
    assert (found.x == x).all() and found.x.dtype == np.float32
    assert schema.inputs(x[0]).shape == (1, 6, 5)


class Items:
    def __init__(self, item, **attributes):
        self.item = item
        vars(self).update(attributes)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return self.item(row)


NAMES = [f"n{n:02}" for n in range(12)]


@pytest.mark.parametrize(
    "source",
    [
        Items(lambda row: (X[row].transpose(2, 0, 1) / 255, Y[row]), classes=NAMES),
        Items(lambda row: (Image.fromarray(X[row, ..., 0]), NAMES[Y[row]])),
        Items(
            lambda row: {"id": row, "img": Image.fromarray(X[row, ..., 0]), "label": int(Y[row])},
            features={"label": types.SimpleNamespace(names=NAMES)},
        ),
        [(x, NAMES[y]) for x, y in zip(X, Y, strict=True)],
    ],
    ids=["tensors", "images", "records", "a list"],
)
def test_any_data_set_with_a_length_and_items(source):
    schema, [found] = data.read(source)
    same(found)
    assert list(schema.class_names) == NAMES


def test_a_mapping_of_splits_keeps_them():
    found = data.load({"test": (X[48:], Y[48:]), "train": (X[:48], Y[:48])})
    same(found, data.dataset(X, Y, ["train"] * 48 + ["test"] * 12))


def test_too_many_class_names_are_refused():
    with pytest.raises(InputError, match="100,001 classes"):
        data.dataset(X, Y, class_names=list(map(str, range(100_001))))


def test_what_no_disk_holds_is_refused():
    with pytest.raises(InputError, match="GB are free"):
        limits.allocate("it", (10**8, 10**7), np.uint8)


def test_data_sets_read_together_match_classes_by_name_and_images_by_the_first():
    colour = np.full((4, 12, 10, 3), 51, np.uint8)
    _, (first, second) = data.read(
        [data.dataset(X[:4] / 300, list("bcbc"), name="a"), data.dataset(colour, list("abab"))]
    )
    assert first.class_names == second.class_names == ("a", "b", "c")
    assert (first.y.tolist(), second.y.tolist()) == ([1, 2, 1, 2], [0, 1, 0, 1])
    np.testing.assert_allclose(second.x, np.full((4, 6, 5, 3), 0.2), rtol=1e-6)
    assert data.whole(first).classes == (1, 2)
    with pytest.raises(InputError, match="number their classes differently"):
        unlike = [data.dataset(X[:4], list(labels), name=labels) for labels in ("bcbc", "abab")]
        data.batch_stream(list(map(data.whole, unlike)), batch_size=2)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_data_stay_on_the_disk_and_stream_to_the_same_result(save, tmp_path, monkeypatch):
    def result():
        loaded = data.load(tmp_path / "large.npz")
        stream = data.batch_stream(data.rotated(loaded, angles=[0, 40]), batch_size=5)
        return loaded, stream, cljax.run(learner, stream)

    learner = cljax.er(cljax.networks.mlp(12, width=4), optax.sgd(0.1), memory_size=9)
    save(tmp_path / "large.npz", x=X, y=Y)
    _, resident, expected = result()
    monkeypatch.setattr(limits, "MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(hosting, "_room", lambda: 1000)
    monkeypatch.setattr(hosting, "_BLOCK_BYTES", 500)
    loaded, stream, found = result()
    assert not loaded.x.flags.owndata and isinstance(loaded.x, np.memmap)
    assert not resident.hosted and stream.inputs() is None and stream.stages[0].chunk == 3
    chex.assert_trees_all_close(found.state, expected.state, atol=1e-6)
    np.testing.assert_array_equal(found.scores, expected.scores)


def test_hosted_episodes_of_several_sets_equal_the_resident_ones(monkeypatch):
    monkeypatch.setattr(hosting, "_BLOCK_BYTES", 1000)
    sets = [
        data.dataset(x, Y, name=str(i), split_by="class", ways=2) for i, x in enumerate((X, ~X))
    ]
    stream = data.episode_stream(sets, episodes=18, ways=2, shots=1, queries=1, test_queries=1)
    hosted = data.on_host(stream)
    expected = list(stream.iterate(stream.stages[1]))
    chex.assert_trees_all_equal(list(hosted.iterate(hosted.stages[1])), expected)
    np.testing.assert_array_equal(hosted.stages[1].plan(1, 5).query.x[3], expected[4].query.x)


def test_a_regression_is_scored_by_the_chosen_function():
    x = np.random.default_rng(0).normal(size=(500, 3))
    table = data.dataset(x, x @ [1.0, -2.0, 0.5], regression=True)
    stream = data.batch_stream([data.whole(table)], batch_size=10, epochs=3)
    learner = cljax.sgd(
        cljax.networks.mlp(1, width=16), optax.adam(0.02), loss=cljax.losses.squared_error
    )
    score = cljax.Score(name="absolute", function=cljax.losses.absolute_error)
    result, test = cljax.run(learner, stream, score=score), table.split == 2
    errors = learner.predict(KEY, result.state, table.x[test]).mean() - table.targets[test]
    assert result.scores[-1, 0] == pytest.approx(float(abs(errors).mean()), rel=1e-4)
    assert result.scores[-1, 0] < 0.2 * result.scores[0, 0]
    with pytest.raises(InputError, match="give the method a loss"):
        cljax.run(cljax.sgd(cljax.networks.mlp(1), optax.sgd(0.1)), stream)
