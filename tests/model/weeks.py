"""Small weekly tables and folders."""

import csv

import numpy as np
import pandas as pd
from PIL import Image

NAMES = np.array(["owl", "ant", "cat", "bee", "elk", "=SUM(A1)", "émeu", "fox"])


def rows(classes, count=40, seed=0):
    """Class c is high in feature c. The features have very different scales."""
    y = np.resize(classes, count)
    x = np.random.default_rng([seed, *classes]).normal(size=(count, 8)) + 7 * np.eye(8)[y]
    frame = pd.DataFrame(x * np.logspace(-2, 3, 8) + 50, columns=list("abcdefgh"))
    return frame.assign(label=NAMES[y])


def table(path, classes, count=40, seed=0):
    rows(classes, count, seed).to_csv(path, index=False)
    return path


def photographs(folder, classes, count=6, seed=0):
    """Each class has a colour, and no two images have one size."""
    rng = np.random.default_rng(seed)
    for label in classes:
        (folder / NAMES[label]).mkdir(parents=True)
        colour = 30 + 170 * np.array([label & 1, label >> 1 & 1, label >> 2])
        for index in range(count):
            pixels = colour + rng.integers(0, 40, (20 + index, 30 - index, 3))
            Image.fromarray(np.uint8(pixels)).save(folder / NAMES[label] / f"{index}.png")
    return folder


def read(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
