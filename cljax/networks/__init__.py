"""Networks as `Model`s, and the adapters that make one from a Flax module."""

from cljax.networks.adapters import as_model, from_nnx
from cljax.networks.adapters.linen import from_linen
from cljax.networks.augmentation import crop_and_flip, with_augmentation, with_normalisation
from cljax.networks.few_shot import conv3, conv4
from cljax.networks.perceptron import bottleneck, mlp
from cljax.networks.resnets import resnet12, resnet18, resnet32

__all__ = [
    "as_model",
    "bottleneck",
    "conv3",
    "conv4",
    "crop_and_flip",
    "from_linen",
    "from_nnx",
    "mlp",
    "resnet12",
    "resnet18",
    "resnet32",
    "with_augmentation",
    "with_normalisation",
]
