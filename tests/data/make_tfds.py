"""Makes tfds.zip: one tiny data set, prepared by tensorflow-datasets in both of its formats.

It needs TensorFlow, which the tests do not. In this folder:

    python -c "import make_tfds; make_tfds.main()"
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds


class Tiles(tfds.core.GeneratorBasedBuilder):
    """Image n is filled with the value n, and its label is n % 3. Split "extra" has no labels."""

    pkg_dir_path = tfds.core.Path(__file__).parent
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(shape=(6, 5, 3)),
            "label": tfds.features.ClassLabel(names=["owl", "ant", "cat"]),
            "coarse": tfds.features.ClassLabel(num_classes=2),
        }
        return self.dataset_info_from_configs(
            features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _split_generators(self, manager):
        ranges = {"train": range(12), "test": range(12, 18), "extra": range(18, 20)}
        return {name: self._generate_examples(numbers) for name, numbers in ranges.items()}

    def _generate_examples(self, numbers):
        for n in numbers:
            image = np.full((6, 5, 3), (n, 0, 9), np.uint8)
            yield n, {"image": image, "label": n % 3 if n < 18 else -1, "coarse": n % 2}


def main():
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    with tempfile.TemporaryDirectory() as folder:
        for form in ("array_record", "tfrecord"):
            Tiles(data_dir=f"{folder}/{form}", file_format=form).download_and_prepare()
        shutil.make_archive(str(Path(__file__).with_name("tfds")), "zip", folder)
