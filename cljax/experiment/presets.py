"""The named benchmarks and their settings. This module does not import JAX."""

from dataclasses import replace

from cljax.model.defaults import FEW_SHOT, HAL, ORDERED, SHORT_RUN, Benchmark, Values

BUDGETS = ("smoke", "cpu", "long", "gpu", "paper")
BUILT_IN = {"stream": "rotated-digits", "episodic": "three-domains"}
# Kim and Saad publish no settings for their baselines. Their ER adds two means.
_KIM_SAAD = {"held_out": "150", "batch_size": 512, "memory_size": 10_000, "means": "two"}

# Chosen on validation images of the training angles.
_PLUS_SHUFFLED = {
    "learning_rate": 0.02,
    "replay_size": 256,
    "label_weight": 0.1,
    "logit_weight": 0.01,
}
_PLUS_TWENTY = {"replay_size": 32, "logit_weight": 1.0, "rho": 0.0, "average_decay": 0.9997}

# From Buzzega et al. (2020), for a memory of 500. They give none for joint, quantile, er-ace and
# cls-er, whose rates `cljax.reproduce standard-mnist` chose.
_DOMAIN_SHIFT = {"batch_size": 128, "replay_size": 128, "memory_size": 500, "learning_rate": 0.2}
_ROTATED: dict[str, Values] = {
    "ewc": {"learning_rate": 0.1, "strength": 0.7},
    "si": {"learning_rate": 0.1, "strength": 1.0, "damping": 1.0},
    "agem": {"learning_rate": 0.3},
    "gss": {"comparisons": 128},
    "hal": {"learning_rate": 0.1, "feature_decay": 0.5, "feature_weight": 0.1},
    "derpp": {"label_weight": 1.0},
    "mas": {"learning_rate": 0.1, "strength": 0.01},
    "gem": {"learning_rate": 0.01},
    "mir": {"learning_rate": 0.1},
    "quantile-plus": _PLUS_TWENTY,
    "joint": {"learning_rate": 0.4},
}
_PERMUTED: dict[str, Values] = {
    # These two strengths were chosen on validation images. EWC's published 0.7 is too weak.
    "ewc": {"learning_rate": 0.1, "strength": 10.0},
    "mas": {"learning_rate": 0.1, "strength": 0.01},
    "lwf": {"learning_rate": 0.1},
    "gem": {"learning_rate": 0.1},
    "mir": {"learning_rate": 0.1},
    "si": {"learning_rate": 0.1, "strength": 0.5, "damping": 1.0},
    "agem": {"learning_rate": 0.1},
    "gss": {"learning_rate": 0.1, "comparisons": 10},
    "hal": {"learning_rate": 0.1, "feature_decay": 0.3, "feature_weight": 0.1},
    "der": {"logit_weight": 1.0},
    "derpp": {"logit_weight": 1.0},
    "joint": {"learning_rate": 0.4},
}
_SPLIT: dict[str, Values] = {
    "ewc": {"strength": 90.0},
    "si": {"learning_rate": 0.1, "strength": 1.0, "damping": 0.9},
    "er": {"learning_rate": 0.1},
    "agem": {"learning_rate": 0.1, "replay_size": 128},
    "gss": {"learning_rate": 0.1, "batch_size": 128, "comparisons": 10},
    "hal": {
        "learning_rate": 0.1,
        "batch_size": 128,
        "replay_size": 128,
        "last_batch": "short",
        "feature_decay": 0.2,
        "feature_weight": 0.5,
    },
    "der": {"logit_weight": 1.0, "replay_size": 128},
    "derpp": {"logit_weight": 1.0},
    "icarl": {"learning_rate": 0.1},
    "mir": {"learning_rate": 0.05},
    "gdumb": {"learning_rate": 0.05},
    **{name: {"learning_rate": 0.1} for name in ("joint", "quantile", "er-ace", "cls-er")},
}

# Mammoth's Split CIFAR-100, as in Boschini et al. (2022).
_MAMMOTH = {
    "width": 64,
    "epochs": 50,
    "learning_rate": 0.03,
    "schedule": "step",
    "normalize": "cifar100",
    "init": "pytorch",
    "last_batch": "short",
    "passes": "separate",
    "first_stage": "plain",
}
_MAMMOTH_METHODS: dict[str, Values] = {
    "er": {"learning_rate": 0.1},
    "der": {"logit_weight": 0.3},
    "derpp": {"logit_weight": 0.1, "label_weight": 0.5},
    "icarl": {"learning_rate": 0.3, "weight_decay": 1e-5},
    "lwf": {"weight_decay": 5e-4},
    "gdumb": {"learning_rate": 0.05, "weight_decay": 1e-6, "fit_epochs": 250, "epochs": 1},
}

_VCBMLS = ("vcbml", "vcbml-delta", "vcbml-map", "vcbml-nor")
# What the sweeps of `cljax.reproduce` chose on validation data, where that is not the default.
_CHOSEN_ON_BANKING: dict[str, Values] = {
    "lwf": {"learning_rate": 1e-4},
    **{name: {"learning_rate": 3e-4} for name in ("er", "mas", "gem")},
}
_CHOSEN_FROM_SCRATCH = SHORT_RUN | {
    "osaka": SHORT_RUN["osaka"] | {"modulation": 2.5},
    "reptile": {"inner_rate": 0.3},
    "protonet": SHORT_RUN["protonet"] | {"scale": 5.0},
    "routed": {"scale": 5.0},
    "vcbml-printed": {"learning_rate": 0.01},
    **{name: {"nu": 0.1} for name in _VCBMLS},
}
_CHOSEN_ON_FEATURES = SHORT_RUN | {
    **{
        name: SHORT_RUN.get(name, {}) | {"inner_rate": 0.3}
        for name in ("toe", "tfs", "ftml", "osml", "osaka", "maml", "anil", "reptile")
    },
    "dpmm": SHORT_RUN["dpmm"] | {"learning_rate": 3e-3},
    "protonet": SHORT_RUN["protonet"] | {"scale": 10.0},
    "routed": {"scale": 10.0},
}

_AS_PUBLISHED: dict[str, Values] = {
    "dpmm": {"concentration": 1.0},
    "osaka": {"first_order": True, "buffer_size": 50, "modulation": 0.25},
    "osml": {"first_order": True},
    "bomvi": {"log_variance": -5.0, "nu": 1.0, "means": "one"},
    "anil": {"inner_steps": 5, "test_steps": 10},
    "reptile": {"inner_steps": [5, 8, 8, 8], "test_steps": 50},
    "protonet": {"metric": "euclidean", "scale": 1.0},
}

_ZHANG_INNER_LOOP = {
    "weight_samples": 5,
    "test_samples": 5,
    "inner_steps": [1, 5, 3, 3],
    "test_steps": [3, 10, 5, 5],
}
_ZHANG = _ZHANG_INNER_LOOP | {
    "width": 64,
    "episodes": 5000 * 32,
    "meta_batch": 32,
    "queries": 15,
    "inner_rate": [0.1, 0.1, 0.1, 0.05],
    "learning_rate": [1e-3, 1e-3, 1e-4, 1e-4],
    "nu": [0.05, 0.005, 1.0, 1.0],
    "inner_kl_weight": 8e-5,
    "kl_phi_scale": 8e-5,
    "outer_support_weight": 1.0,
    "model_inputs": False,
    "remat": True,
    "chunk_size": 1,
}

_LONG = {
    "width": 64,
    "augment": True,
    "optimizer": "adamw",
    "schedule": "cosine",
    "episodes": 8000,
}
_ONE_GPU = {
    "network": "resnet12",
    "width": 64,
    "dtype": "bfloat16",
    "augment": True,
    "optimizer": "adamw",
    "learning_rate": 1e-3,
    "average_decay": 0.995,
    "episodes": 12_000,
    "queries": 15,
    "test_episodes": 600,
}
_FOUR_DOMAINS = Benchmark(
    family="episodic",
    summary="Zhang et al.'s: Omniglot, CIFAR-FS, miniImageNet and VGG Flowers",
    datasets=("omniglot", "cifar_fs", "mini_imagenet", "vgg_flowers"),
    defaults=FEW_SHOT,
    methods=_CHOSEN_FROM_SCRATCH,
    budgets={"paper": _ZHANG, "long": _LONG, "gpu": _ONE_GPU},
    method_budgets={(method, "paper"): values for method, values in _AS_PUBLISHED.items()}
    | {(method, "cpu"): {"sharpness": 2.0} for method in _VCBMLS},
)
_ON_DINOV2 = {
    "encoder": "facebook/dinov2-small",
    "image_size": 112,
    "pooling": "class",
    "width": 32,
    "episodes": 4000,
    "kl_phi_scale": 8e-5,
}
_SPLIT_MNIST = Benchmark(
    family="stream",
    summary="5 pairs of digits, class-incremental",
    datasets=("mnist",),
    scenario="splits",
    count=5,
    defaults={"batch_size": 10, "replay_size": 10, "memory_size": 500, "learning_rate": 0.03},
    methods=_SPLIT,
)

_FROM_FILES = {
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "batch_size": 32,
    "replay_size": 32,
    "memory_size": 2000,
    "epochs": 5,
}
_TUNED_ON_A_GPU = {"epochs": 10, "batch_size": 64, "schedule": "cosine", "learning_rate": 1e-3}

OWN_NAME = "own-data"
BENCHMARKS = {
    "rotated-digits": Benchmark(
        family="stream",
        summary="built in: generated digits at 7 angles in turn, the last held out",
        datasets=("digits",),
        scenario="angles",
        defaults={"held_out": "150", "batch_size": 64, "memory_size": 1000, "learning_rate": 0.05},
    ),
    "rotated-mnist": Benchmark(
        family="stream",
        summary="Kim and Saad's protocol: 6 angles shuffled together, 150 degrees held out",
        datasets=("mnist",),
        scenario="angles",
        defaults=_KIM_SAAD | {"order": "shuffled"},
        methods={"quantile-plus": _PLUS_SHUFFLED},
    ),
    "rotated-mnist-sequential": Benchmark(
        family="stream",
        summary="the same angles in ascending order",
        datasets=("mnist",),
        scenario="angles",
        defaults=_KIM_SAAD,
    ),
    "rotated-mnist-20": Benchmark(
        family="stream",
        summary="20 angles, drawn from 0 to 180 degrees by the seed",
        datasets=("mnist",),
        scenario="rotations",
        count=20,
        defaults=_DOMAIN_SHIFT,
        methods=_ROTATED,
    ),
    "permuted-mnist": Benchmark(
        family="stream",
        summary="20 permutations of the pixels, drawn by the seed",
        datasets=("mnist",),
        scenario="permutations",
        count=20,
        defaults=_DOMAIN_SHIFT,
        methods=_PERMUTED,
    ),
    "plasticity-mnist": Benchmark(
        family="stream",
        summary="500 permutations of 10,000 images: does the network go on learning?",
        datasets=("mnist",),
        scenario="permutations",
        count=500,
        defaults={
            "examples": 10_000,
            "batch_size": 16,
            "optimizer": "adam",
            "learning_rate": 1e-3,
            "online": True,
            "test_on": "current",
            "measure_plasticity": True,
        },
        methods=HAL,
        budgets={"smoke": {"stages": 5}},
    ),
    "split-mnist": _SPLIT_MNIST,
    "split-fashion-mnist": replace(
        _SPLIT_MNIST, summary="the same with Fashion-MNIST", datasets=("fashion_mnist",)
    ),
    "split-cifar100": Benchmark(
        family="stream",
        summary="10 groups of 10 classes, class-incremental",
        datasets=("cifar100",),
        scenario="splits",
        count=10,
        defaults={
            "network": "resnet18",
            "width": 8,
            "epochs": 3,
            "augment": True,
            "batch_size": 32,
            "replay_size": 32,
            "memory_size": 2000,
        },
        budgets={"smoke": {"width": 4}, "paper": _MAMMOTH},
        method_budgets={
            ("ranpac-adapted", "gpu"): _TUNED_ON_A_GPU
            | {"encoder": "facebook/dinov2-base", "image_size": 112},
            **{(method, "paper"): values for method, values in _MAMMOTH_METHODS.items()},
        },
    ),
    "split-banking77": Benchmark(
        family="stream",
        summary="7 groups of 11 intents of a bank's customers, from a sentence encoder",
        datasets=("banking77",),
        scenario="splits",
        count=7,
        defaults=_FROM_FILES | {"encoder": "sentence-transformers/all-MiniLM-L6-v2"},
        methods=_CHOSEN_ON_BANKING,
        method_budgets={("ranpac-adapted", "gpu"): _TUNED_ON_A_GPU | {"max_tokens": 64}},
    ),
    "pacs": Benchmark(
        family="stream",
        summary="7 kinds of object as paintings, cartoons, photographs and sketches, in turn",
        datasets=("pacs",),
        defaults=_FROM_FILES | {"network": "conv4", "width": 32, "epochs": 3},
        methods=HAL,
        budgets={"smoke": {"width": 4, "examples": 100}},
    ),
    "electricity": Benchmark(
        family="stream",
        summary="whether a price rises, half-hourly in order of time, by test-then-train",
        datasets=("electricity",),
        defaults=_FROM_FILES | ORDERED,
        methods=HAL,
    ),
    "three-domains": Benchmark(
        family="episodic",
        summary="built in: generated glyphs, textures and palettes",
        datasets=("glyphs", "textures", "palettes"),
        defaults={"episodes": 400, "test_episodes": 40},
        methods=SHORT_RUN,
    ),
    "four-domains": _FOUR_DOMAINS,
    "four-domains-switching": replace(
        _FOUR_DOMAINS,
        summary="the same four, switching and returning at random, unannounced",
        defaults=_FOUR_DOMAINS.defaults | {"switch_every": 100, "task_free": True, "online": True},
        budgets={"long": _LONG, "gpu": _ONE_GPU},
        method_budgets={},
    ),
    "four-domains-features": replace(
        _FOUR_DOMAINS,
        summary="the same four in turn, from a pretrained DINOv2, with the paper's inner loop",
        defaults=_FOUR_DOMAINS.defaults | _ZHANG_INNER_LOOP | _ON_DINOV2,
        methods=_CHOSEN_ON_FEATURES,
        budgets={},
        method_budgets={},
    ),
    "omniglot-meta-continual": Benchmark(
        family="episodic",
        summary="episodes as streams of classes: 600 characters in turn, 15 drawings each",
        datasets=("omniglot_rotated",),
        defaults={
            "network": "conv3",
            "width": 64,
            "schedule": "cosine",
            "episodes": 2000,
            "meta_batch": 1,
            "ways": 120,
            "shots": 2,
            "queries": 1,
            "test_ways": 600,
            "test_shots": 15,
            "test_queries": 5,
            "test_episodes": 4,
            "test_on": "seen",
            "running_statistics": True,
            "transductive": False,
        },
        methods={"gemcl": {"prior_variance": 1.0}},
        budgets={"smoke": {"ways": 10, "test_ways": 20}, "long": {"episodes": 5000}},
    ),
    "sinusoid": Benchmark(
        family="episodic",
        summary="built in: regression on generated sine waves (Finn et al.)",
        datasets=("sinusoid",),
        defaults={
            "network": "mlp",
            "width": 40,
            "episodes": 40_000,
            "meta_batch": 10,
            "shots": 10,
            "queries": 10,
            "inner_rate": 0.01,
            "test_steps": 1,
        },
        methods=SHORT_RUN,
    ),
}
