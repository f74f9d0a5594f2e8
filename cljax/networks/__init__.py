"""Networks as `Model`s, and the adapter that makes one from a Flax Linen module."""

from cljax.networks.augmentation import crop_and_flip, with_augmentation
from cljax.networks.few_shot import conv4
from cljax.networks.linen import from_linen
from cljax.networks.standard import mlp, resnet18

__all__ = ["conv4", "crop_and_flip", "from_linen", "mlp", "resnet18", "with_augmentation"]
