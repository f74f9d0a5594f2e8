import jax
import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from cljax import InputError, data
from tests.helpers import toy_images

TOY = toy_images()
ANGLES = data.rotated(TOY, angles=[0, 90, 180])


def planned(feed):
    """The (row, view) pairs of a feed's real examples."""
    plan = feed.plan(0, feed.steps)
    return [tuple(pair) for pair in plan.x[plan.mask].tolist()]


def viewed(domain, split="test"):
    stream = data.batch_stream([domain], batch_size=99)
    batch = next(stream.iterate(stream.tests[0] if split == "test" else stream.stages[0]))
    return np.asarray(batch.x)[batch.mask]


@pytest.mark.parametrize("angle", [0, 25, 90, 150, -37.5])
def test_rotation_matches_scipy(angle):
    x = np.random.default_rng(0).integers(1, 256, (2, 9, 12, 3), np.uint8)
    x = x[:, :, :9] if angle == 90 else x  # A quarter turn of 9x12 lands between pixels.
    source = data.dataset(x, [0, 0], ["train", "test"])
    options = {"axes": (1, 2), "reshape": False, "order": 0, "mode": "grid-constant"}
    expected = scipy.ndimage.rotate(x[1:], angle, **options)
    np.testing.assert_array_equal(viewed(data.rotated(source, angles=[angle])[0]), expected)


def test_a_stage_views_training_and_test_images_alike_and_the_next_differently():
    image = np.arange(36, dtype=np.uint8).reshape(1, 6, 6, 1)
    twice = data.dataset(np.concatenate([image, image]), [0, 0], ["train", "test"])
    first, second = data.permuted(twice, count=2)
    np.testing.assert_array_equal(viewed(first, "train"), viewed(first))
    assert sorted(viewed(first).ravel()) == list(range(36))
    assert (viewed(first) != viewed(second)).any()


def test_scenarios_compose():
    half = data.split(TOY, count=2)[1]
    turned = data.rotated(data.rotated(half, angles=[90])[0], angles=[90])[0]
    expected = TOY.x[(TOY.y >= 2) & (TOY.split == 2), ::-1, ::-1]
    np.testing.assert_array_equal(viewed(turned), expected)
    assert turned.name == "classes 2-3, 90°, 90°"


@given(
    st.sampled_from(["sequential", "shuffled", "blended"]),
    st.integers(1, 50),
    st.integers(1, 3),
    st.floats(0, 1),
)
def test_every_example_comes_once_an_epoch(order, batch_size, epochs, overlap):
    domains = [*ANGLES[:2], *data.split(TOY, count=3)[:2]]
    options = {"pieces": 5} if order == "shuffled" else {"overlap": overlap}
    stream = data.batch_stream(
        domains, batch_size=batch_size, order=order, epochs=epochs, **options
    )
    expected = [(row, view) for view, d in enumerate(domains) for row in d.rows("train").tolist()]
    assert sorted(pair for s in stream.stages for pair in planned(s)) == sorted(expected * epochs)


def test_a_plan_depends_on_its_seed_and_not_on_how_it_is_cut():
    def stage(seed):
        return data.batch_stream(ANGLES, batch_size=5, epochs=2, seed=seed).stages[1]

    whole = stage(0).plan(0, 20)
    np.testing.assert_array_equal(stage(0).plan(7, 13).x, whole.x[7:13])
    assert (whole.x != stage(1).plan(0, 20).x).any() and (whole.x[:10] != whole.x[10:]).any()


def test_a_blend_fades_linearly_across_the_boundary():
    domains = data.rotated(toy_images(train=250), angles=[0, 90])
    stream = data.batch_stream(domains, batch_size=100, order="blended", overlap=1.0)
    shares = np.concatenate([stage.plan(0, 10).x[..., 1].mean(1) for stage in stream.stages])
    np.testing.assert_allclose(shares, np.clip((np.arange(20) - 4.5) / 10, 0, 1), atol=0.011)


def test_a_held_out_domain_is_tested_but_never_trained_on():
    stream = data.batch_stream(ANGLES, batch_size=7, order="shuffled", held_out=["90°"])
    assert stream.domains == ("0°", "90°", "180°")
    assert stream.trained.tolist() == [[True, False, True]]
    assert {view for _, view in planned(stream.stages[0])} == {0, 2}


def test_validation_images_come_from_the_training_split_and_leave_it():
    source = data.with_validation(TOY, fraction=0.25)
    stream = data.batch_stream([data.whole(source)], batch_size=7, test_split="val")
    train, val = ({row for row, _ in planned(f[0])} for f in (stream.stages, stream.tests))
    assert len(val) == 12 and not train & val and train | val == set(range(48))


def test_different_data_sets_share_a_stream():
    other = toy_images(name="other", seed=1)
    stream = data.batch_stream([data.whole(TOY), data.whole(other)], batch_size=4)
    batch = next(stream.iterate(stream.tests[1]))
    np.testing.assert_array_equal(batch.x[:20], other.x[48:])


def episode_plan(source, count, **options):
    options = {"ways": 2, "shots": 1, "queries": 1, "test_queries": 1, "meta_batch": 1} | options
    stage = data.episode_stream([source], episodes=count, **options).stages[0]
    return jax.tree.map(lambda leaf: leaf[:, 0], stage.plan(0, stage.steps))


def test_each_class_takes_each_label_equally_often():
    source = toy_images(classes=5)
    plan = episode_plan(source, 1000, ways=5)
    classes = source.y[plan.support.x[..., 0]]
    np.testing.assert_array_equal(classes, source.y[plan.query.x[..., 0]])
    table = np.bincount((5 * classes + plan.support.y).ravel())
    assert len(table) == 25 and scipy.stats.chisquare(table).pvalue > 1e-3


def test_support_and_queries_are_disjoint_and_a_small_class_is_named():
    source = toy_images(train=2)
    plan = episode_plan(source, 50)
    assert (plan.support.x[..., 0] != plan.query.x[..., 0]).all()
    with pytest.raises(InputError, match="class '0' of toy has 2 train examples"):
        episode_plan(source, 1, shots=2)
    with pytest.raises(InputError, match="4 train classes, too few for 5-way"):
        episode_plan(source, 1, ways=5)


def test_test_episodes_are_the_same_for_any_seed_order_and_meta_batch():
    def tests(domains, **options):
        sizes = {"ways": 2, "shots": 1, "test_queries": 2, "test_episodes": 5, "episodes": 1}
        stream = data.episode_stream(domains, **sizes, **options)
        feed = stream.tests[stream.domains.index("toy")]
        return np.concatenate([np.asarray(e.query.x)[e.query.mask] for e in stream.iterate(feed)])

    other = toy_images(name="other", seed=1)
    first = tests([TOY], seed=0, meta_batch=2)
    assert len(first) == 20
    np.testing.assert_array_equal(first, tests([other, TOY, other], seed=1, meta_batch=3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.batch_stream(ANGLES, batch_size=0), "batch_size"),
        (lambda: data.batch_stream(ANGLES, batch_size=1, held_out=["5°"]), "cannot hold out"),
        (lambda: data.batch_stream(ANGLES[:1], batch_size=1, held_out=["0°"]), "nothing to train"),
        (lambda: data.batch_stream(ANGLES, batch_size=1, test_split="val"), "no val examples"),
        (lambda: data.batch_stream([], batch_size=1), "none"),
        (lambda: data.episode_stream([TOY, toy_images()], episodes=1), "two different domains"),
        (lambda: data.episode_stream([TOY, toy_images(side=5, name="b")], episodes=1), "one kind"),
        (lambda: data.split(TOY, count=5), "too few"),
        (lambda: data.dataset([[1.0], [np.nan]], [0, 1], ["train"] * 2), "row 1 .* not finite"),
        (lambda: data.dataset([[1.0]], [0, 1], ["train"]), "shapes"),
        (lambda: data.dataset([[1.0]], [0], ["tarin"]), "row 0 .* split"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("batch_size", [1, 5, 23, 47, 48, 100])
def test_batches_share_a_shortfall_so_that_none_is_small(batch_size):
    feed = data.batch_stream([data.whole(toy_images())], batch_size=batch_size).stages[0]
    plan = feed.plan(0, feed.steps)
    sizes = plan.mask.sum(1)
    assert feed.steps == -(-48 // batch_size) and np.ptp(sizes) <= 1
    assert sorted(plan.x[plan.mask][:, 0]) == list(range(48))
