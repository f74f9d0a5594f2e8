"""What the cache computes, keeps and shares."""

import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.feature_extraction.text import HashingVectorizer

from cljax import InputError, encoders, progress
from cljax.encoders import feature_cache
from tests.encoders import tiny
from tests.helpers import ROOT

NUMBERS = [str(number) for number in range(1200)]
SQUARES = [[number, number**2] for number in range(1200)]


def squares(folder, seen, **options):
    """A cached encoder of numerals, which notes in `seen` the ones that it computes."""

    def function(texts):
        seen.extend(filter(str.isdigit, texts))
        return [[int(text), int(text) ** 2] if text.isdigit() else [0, 0] for text in texts]

    encoder = encoders.from_function(function, modality="text", name="squares")
    return encoders.cached(encoder, folder, **options)


def test_repeated_reordered_and_overlapping_inputs_are_computed_once(tmp_path):
    seen = []
    assert squares(tmp_path, seen)(NUMBERS[:700] * 2).tolist() == SQUARES[:700] * 2
    assert squares(tmp_path, seen)(NUMBERS[::-1]).tolist() == SQUARES[::-1]
    assert sorted(seen) == sorted(NUMBERS)


def test_a_hit_compiles_nothing_even_if_the_checkpoint_has_moved(vit, images, tmp_path, caplog):
    first = encoders.cached(vit, tmp_path)(images)
    np.testing.assert_array_equal(first, vit(images))
    with jax.log_compiles():
        moved = encoders.cached(encoders.load(shutil.copytree(vit.name, tmp_path / "to")), tmp_path)
        np.testing.assert_array_equal(moved([Image.fromarray(x) for x in images]), first)
    assert "Compiling" not in caplog.text
    assert (moved.size, moved.modality, moved.weights.keys()) == (64, "image", vit.weights.keys())
    np.testing.assert_array_equal(moved.prepare(images), vit.prepare(images))


def test_images_are_known_by_their_content(images, tmp_path):
    seen = []

    def summary(batch):
        seen.extend(batch)
        return [[x.mean(), len(x)] for x in batch]

    plain = encoders.from_function(summary, modality="image", name="summary")
    encoder, path = encoders.cached(plain, tmp_path), tmp_path / "a.png"
    for image in (images[0], images[1], images[1].reshape(30, 24, 3)):
        Image.fromarray(image).save(path)
        seen.clear()
        found = encoder([path, shutil.copy(path, tmp_path / "b.png"), path.read_bytes(), image])
        np.testing.assert_allclose(found, [[image.mean(), len(image)]] * 4, rtol=1e-6)
        assert len(seen) == 2


def test_whatever_changes_the_features_changes_the_file(vit, bert, tmp_path):
    settings = [{}, {"image_size": 24}, {"pooling": "class"}, {"normalize": False}]
    variants = [encoders.load(vit.name, **each) for each in [*settings, {"dtype": "bfloat16"}]]
    variants += [encoders.load(tiny.write_vit(tmp_path / "other", seed=1))]
    variants += [bert, encoders.load(bert.name, max_tokens=8)]
    for encoder in variants:
        encoders.cached(encoder, tmp_path)([])
    assert len(list(tmp_path.glob("v1-*.sqlite"))) == len(variants)


_SCRIPT = """
import functools
import jax
import numpy as np

WORDS, SCALE, OFFSETS = ["card", "pin"], 2, np.array([0, 5])

def count(text, word):
    return text.count(word)

class Counter:
    def __call__(self, texts):
        return [[count(text, word) for word in WORDS if word not in {"a", "b"}] for text in texts]

def made(counter):
    @functools.cache
    def one(text, power=1):
        return SCALE * (np.array(counter([text])[0]) * 2) ** power * OFFSETS
    return lambda texts: [one(text) for text in texts]

function = made(Counter())
"""


def from_script(script, folder):
    """The script's function, alone and cached."""
    names = {"__name__": "script"}
    exec(script, names)
    encoder = encoders.from_function(names["function"], modality="text", name="mine")
    return encoder, encoders.cached(encoder, folder)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"pin"', '"lost"'),
        ('"pin"], 2', '"pin"], 3'),
        ("[0, 5]", "[0, 6]"),
        ("text.count(word)", "text.count(word) ** 2"),
        ("[count(", "[-count("),
        ("power=1", "power=2"),
        ("[one(text)", "[3 * one(text)"),
    ],
)
def test_an_edited_function_gives_new_features(old, new, tmp_path):
    """None of these edits changes the features of the sample, which has neither word."""
    before = from_script(_SCRIPT, tmp_path)[1](["a pin for a pin"])
    plain, cached = from_script(_SCRIPT.replace(old, new), tmp_path)
    after = cached(["a pin for a pin"])
    assert after.tolist() == plain(["a pin for a pin"]).tolist() != before.tolist()


def test_a_comment_or_another_function_keeps_the_features(tmp_path):
    for script in (_SCRIPT, "# A remark.\ndef other(): pass\n" + _SCRIPT):
        from_script(script, tmp_path)[1](["a pin"])
    assert len(list(tmp_path.iterdir())) == 1


def test_a_librarys_model_with_other_weights_gives_new_features(tmp_path):
    for size in (2, 4):
        hashed = HashingVectorizer(n_features=4, ngram_range=(size, size), analyzer="char")
        encoder = encoders.from_function(
            lambda texts, model=hashed: model.transform(texts).toarray(), modality="text", name="n"
        )
        np.testing.assert_array_equal(
            encoders.cached(encoder, tmp_path)(["card"]), encoder(["card"])
        )


_WORKER = """
import os, sys
from cljax.encoders import feature_cache
from tests.encoders.test_feature_cache import NUMBERS, squares

class Fatal(list):
    def extend(self, texts):
        if sys.argv[2] in texts:
            os._exit(9)

feature_cache._SECONDS_BETWEEN_WRITES = 0
encoder = squares(sys.argv[1], Fatal())
print("ready", flush=True)
input()
encoder(NUMBERS)
"""


def test_a_killed_pass_resumes_while_another_process_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_SECONDS_BETWEEN_WRITES", 0)
    command, seen = [sys.executable, "-c", _WORKER, tmp_path, "72"], []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as worker:
        assert worker.stdout.readline() == "ready\n"
        print(file=worker.stdin, flush=True)
        assert squares(tmp_path, [])(NUMBERS[30:50]).tolist() == SQUARES[30:50]
    assert worker.returncode == 9
    assert squares(tmp_path, seen)(NUMBERS[:80]).tolist() == SQUARES[:80]
    # Only the batch in which it died is lost, and where that began depends on who was first.
    assert seen == NUMBERS[80 - len(seen) : 80] and 8 <= len(seen) <= 30


def test_features_before_a_failure_are_kept(tmp_path):
    class Failing(list):
        def extend(self, texts):
            if "70" in texts:
                raise ZeroDivisionError

    seen = []
    with pytest.raises(ZeroDivisionError):
        squares(tmp_path, Failing())(NUMBERS)
    assert squares(tmp_path, seen)(NUMBERS[:70]).tolist() == SQUARES[:70]
    assert seen == NUMBERS[64:70]


def test_damage_is_mended_or_explained(tmp_path):
    seen = []
    squares(tmp_path, [])(NUMBERS[:99])
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(np.float32([77, 77**2]).tobytes(), b"damaged!"))
    for _ in range(2):
        assert squares(tmp_path, seen)(NUMBERS[:99]).tolist() == SQUARES[:99]
    assert seen == ["77"]
    path.write_bytes(b"not a database" * 99)
    with pytest.raises(InputError, match=r"is damaged .*: delete it$"):
        squares(tmp_path, [])(["1"])
    with pytest.raises(InputError, match="XDG_CACHE_HOME"):
        squares(path / "under a file", [])(["1"])


def test_progress_shows_in_a_log_as_whole_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    squares(tmp_path, [], progress=False)(NUMBERS[:30])
    squares(tmp_path, [])(NUMBERS[:30])
    assert capsys.readouterr().err == ""
    squares(tmp_path, [])(NUMBERS[:50])
    assert capsys.readouterr().err == "Encoding texts with squares: 50 of 50\n"


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress.shown("[red] squares", 50) as show:
        show(25)
    shown = capsys.readouterr().err
    assert "[red] squares" in shown and "50%" in shown
