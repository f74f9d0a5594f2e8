"""Builds the learner of a `Spec` and a `Schema`."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cljax import frozen, networks, plasticity, plugins, trees
from cljax.checks import ChunkSize, InputError, Kind, rule_of
from cljax.data import Dataset, Schema, Stream, on_host
from cljax.data.schema.units import KNEE, UNBOUNDED, Scaling, Units
from cljax.engine import program_cache
from cljax.engine.evaluation import SCORES
from cljax.engine.history import Run
from cljax.engine.in_numpy import NumpyPiecemeal
from cljax.engine.piecemeal import Piecemeal
from cljax.methods.episodic.sharpening import sharpened
from cljax.methods.registry import method_named
from cljax.methods.wrappers import averaged, in_running_units, in_units
from cljax.model.defaults import OWN
from cljax.model.encoding import encoder_of
from cljax.model.settings import CHANNELS, INITIALISED, flag
from cljax.model.spec import Spec
from cljax.model.staging import schema_of
from cljax.types import Batch, Episode, Learner, Loss, Model, Score, Stage, State

_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "adam": optax.adam,
    "adamw": functools.partial(optax.adamw, weight_decay=0.1),
    "muon": optax.contrib.muon,
}
_SCHEDULES = {
    "cosine": lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
    "step": lambda done: jnp.where(done < 0.7, 1, jnp.where(done < 0.9, 0.1, 0.01)),
}
_RIDGE_LEARNERS = ("ranpac", "acil")
UNSCHEDULED = Stage(index=0, start=0, steps=1, step=0)
_OF_THE_NETWORK = ("network", "width", "dtype", "augment", "init", "normalize")


class _Scalings(NamedTuple):
    """How a learner's data are scaled. They are traced, so that new units compile nothing.

    Attributes:
        own: The inputs that the learner standardises itself.
        running: Those that are scaled by the rows so far, and the knee for them.
    """

    inputs: Scaling | None = None
    targets: Scaling | None = None
    own: Any = None
    running: Any = None
    knee: Any = None


def in_numpy(spec: Spec, schema: Schema) -> bool:
    """Whether a model's state is a closed-form learner's own, and so is kept on the host."""
    return spec.sums and not (spec.code or schema.running)


def needed_outputs(spec: Spec, schema: Schema) -> int:
    if schema.regression:
        return len(schema.target_units)
    return spec.settings["ways"] if spec.family == "episodic" else len(schema.class_names)


def outputs_of(spec: Spec, schema: Schema) -> int:
    """How many the state has room for."""
    return needed_outputs(spec, schema) + spec.spare_outputs


def inputs_of(spec: Spec, schema: Schema) -> int:
    """The length of an input's last axis that the state has room for."""
    return schema.shape[-1] + spec.spare_inputs


def run_of(
    spec: Spec,
    stream: Stream,
    seed: int,
    episode_devices: int = 1,
    *,
    every_stage: bool = True,
    before: tuple[int, int] = (0, 0),
) -> Run:
    """A run whose float settings are traced, so that it shares programs with others."""
    stages = len(stream.stages)
    for name, value in spec.settings.items():
        if isinstance(value, list) and len(value) != stages:
            raise InputError(
                f"{flag(name)} has {len(value)} values for {stages} stages: "
                "give one value, or one for each stage"
            )
    schema = schema_of(stream.numbering.datasets[0])
    spec = spec.with_stages(before[0] + stages)
    every_stage = every_stage or stream.test_on == "current"  # Its last test alone says little.
    is_staged = any(isinstance(value, list) for value in spec.settings.values())
    recipes = [
        recipe_of(spec, schema, s, episode_devices) for s in range(stages if is_staged else 1)
    ]
    # A benchmark is worth compiling, and so is test-then-train, which predicts at every step.
    is_light = spec.preset is OWN[spec.family] and not spec.settings["online"]
    stays = in_numpy(spec, schema) and is_light and jax.process_count() == 1
    return Run(
        recipes=recipes if is_staged else recipes * stages,
        stream=on_host(stream) if stays else stream,
        in_numpy=stays,
        seed=seed,
        score=score_of(spec, schema),
        online=spec.settings["online"],
        hooks=not spec.settings["task_free"],
        every_stage=every_stage,
        test_every=spec.general("test_every") if every_stage else 0,
        before=before,
    )


def piecemeal(spec: Spec, schema: Schema, seed: int) -> Piecemeal:
    """What gives a spec's learner a few rows at a time."""
    driver = NumpyPiecemeal if in_numpy(spec, schema) else Piecemeal
    size = 1 if spec.in_time else spec.settings.get("batch_size", 1)
    hooks = not spec.settings["task_free"]
    return driver(recipe=recipe_of(spec, schema, -1), seed=seed, batch_size=size, hooks=hooks)


def recipe_of(
    spec: Spec, schema: Schema, stage: int, episode_devices: int = 1, **more: Any
) -> Callable[[Stage], Learner]:
    """What builds a stage's learner. Its arguments are the numbers that may be traced.

    Args:
        more: Arguments of the method's factory that are not settings.
    """
    method, swept = method_named(spec.method), spec.swept
    if schema.several and not (in_numpy(spec, schema) and spec.method in _RIDGE_LEARNERS):
        which = "a stream in order of time" if schema.running else spec.method
        raise InputError(f"{which} takes one label an example: for several, use ranpac or acil")

    def at_stage(value: Any) -> Any:
        return value[stage] if isinstance(value, list) else value

    general, own, static = {}, {}, dict(more)
    for name, value in spec.of_kind(Kind.TRACED).items() if spec.needs.optimizer else ():
        # At 0, it need not wrap the optimiser or the learner. A method's own has only its name.
        if np.any(value) or (name in swept and name not in method.settings):
            general[name] = np.float32(at_stage(value))
    for name, setting in method.settings.items():
        value = at_stage(spec.settings[name])
        if name == "learning_rate":
            general[name] = np.float32(value)
        elif setting.is_(Kind.TRACED) and (name in swept or not setting.is_(Kind.EXACT)):
            own[name] = np.float32(value)
        elif setting.rule == rule_of(ChunkSize):  # The flag is for one device, the factory for all.
            static[name] = (value or trees.prefers_loops()) * episode_devices
        else:
            static[name] = value
    if loss := _loss(spec.general("loss"), schema.regression):
        if not plugins.takes(method.load(), "loss"):
            other = "er" if spec.family == "stream" else "maml"
            raise InputError(f"{spec.method} takes no loss, so it only classifies: try {other}")
        static["loss"] = loss
    if spec.family == "episodic" and spec.general("test_ways") > outputs_of(spec, schema):
        if not takes_any_ways(spec):
            raise InputError(
                f"{spec.method} has an output for each of --ways, so --test-ways cannot be more: "
                "raise --ways, or use a method that takes any number, such as protonet"
            )
        static.setdefault("ways", spec.general("test_ways"))
    if "sharpness" in general and schema.regression:
        raise InputError("--sharpness scales a classifier's logits, and these data have no classes")
    optimizer = spec.general("optimizer"), spec.general("schedule")
    if "momentum" in general and optimizer[0] != "sgd":
        raise InputError(f"--momentum is for --optimizer sgd, and this run's is {optimizer[0]}")
    model = _model_of(spec, schema) if spec.needs.optimizer else outputs_of(spec, schema)
    running_targets = schema.running and schema.regression
    around = running_targets, spec.family == "stream" and spec.general("measure_plasticity")
    stages = spec.stage_count if spec.code else 1  # No bundled method asks, so none compiles anew.
    build = _builder(spec.method, model, optimizer, tuple(static.items()), stages, *around)
    if not (spec.code or spec.general("lora_rank")):
        network = [spec.general(name) for name in _OF_THE_NETWORK]
        sizes = outputs_of(spec, schema), inputs_of(spec, schema), schema.shape[:-1], schema.dtype
        named = {name: getattr(value, "__name__", value) for name, value in static.items()}
        program_cache.describe(build, [spec.method, network, sizes, optimizer, named, around])
    return jax.tree_util.Partial(build, general=general, own=own, units=_scalings(spec, schema))


def takes_any_ways(spec: Spec) -> bool:
    """Whether an episodic learner's state can predict for any number of classes."""
    return plugins.takes(method_named(spec.method).load(), "ways")


def final_learner(spec: Spec, schema: Schema, **more: Any) -> Learner:
    """The learner of a run's last stage, at the start of its schedule."""
    return recipe_of(spec, schema, -1, **more)(UNSCHEDULED)


def example_of(spec: Spec, schema: Schema) -> Batch | Episode:
    """Zeros in the shape of one step's data."""
    values, shape = spec.settings, (*schema.shape[:-1], inputs_of(spec, schema))

    def batch(*lead: int) -> Batch:
        y = np.zeros(lead, np.int32)
        if schema.regression or schema.several:
            y = np.zeros((*lead, outputs_of(spec, schema)), bool if schema.several else np.float32)
        return Batch(x=np.zeros((*lead, *shape), schema.dtype), y=y, mask=np.ones(lead, bool))

    if spec.family == "stream":
        return batch(1 if spec.sums and not spec.code else values["batch_size"])
    ways = 1 if schema.regression else values["ways"]
    return Episode(
        support=batch(values["meta_batch"], ways * values["shots"]),
        query=batch(values["meta_batch"], ways * values["queries"]),
    )


def state_template(spec: Spec, schema: Schema) -> State:
    """The shapes and dtypes of a state, without its frozen weights."""
    init = final_learner(spec, schema).init
    return frozen.stripped(jax.eval_shape(init, jax.random.key(0), example_of(spec, schema)))


def wants_ids(spec: Spec, first: Dataset) -> bool:
    """Whether a user's model takes these whole numbers as integers, and not as floats."""
    name = spec.settings.get("model")
    if not (name and spec.settings.get("inputs") == "auto"):
        return False
    if first.x.dtype != np.float32 or first.x.ndim != 2 or (first.x[:1000] % 1).any():
        return False

    def takes(kind: str) -> bool:
        shape = first.x.shape[1:]
        try:
            model = _model(2, shape, kind, network=name)
            jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((2, *shape), kind))
        except (ValueError, TypeError):
            return False
        return True

    return not takes("float32") and takes("int32")


def score_of(spec: Spec, schema: Schema) -> Score | None:
    name = spec.settings["score"]
    if not schema.regression:
        if name != "auto":
            raise InputError("--score is for regression, and these data have classes")
        return None
    found = SCORES.get("squared_error" if name == "auto" else name) or plugins.imported(name)
    if not isinstance(found, Score):
        raise InputError(f"{name} should be a cljax.Score, not {found!r:.60}")
    return found


def _scalings(spec: Spec, schema: Schema) -> _Scalings:
    """The schema's units, as this spec's learner takes them."""
    targets = None
    if schema.regression and schema.options.standardize and not schema.running:
        targets = schema.target_units.scaling()
    units = schema.units
    knee = np.float32(UNBOUNDED if units.linear else KNEE)
    if not len(units):
        return _Scalings(targets=targets, knee=knee)
    quantities = np.pad(schema.quantities, (0, spec.spare_inputs))
    # Features of unit length stay so for a learner with no gradient, and its columns shrink too.
    is_encoded = schema.encoded_width and not quantities[0]
    shrinks = is_encoded and not (spec.needs.optimizer or spec.in_time or units.linear)
    gain = 1 / math.sqrt(schema.encoder["size"]) if shrinks and schema.encoder else 1.0
    if shrinks and not schema.table_width and schema.shape[0] == round(gain**-2):
        return _Scalings(targets=targets)
    if schema.running:
        scale = np.where(quantities[: len(units)], 1, units.scale)
        units, gain = Units().with_features(0, scale, -UNBOUNDED, UNBOUNDED), 1.0
    if spec.spare_inputs:
        units = units.with_features(np.zeros(spec.spare_inputs), 1, 0, 0)
    own = None
    can_rescale = spec.sums and _takes(spec.method, "standardize") and len(schema.shape) == 1
    if can_rescale and schema.options.standardize:
        own = None if is_encoded or units.linear or schema.running else quantities
    if spec.in_time:
        own = quantities & schema.options.standardize
    # An episode is learnt from its own support set, wherever that lies.
    bends = own is None and spec.family == "stream"
    inputs: Scaling | None = units.scaling(knee=KNEE if bends else UNBOUNDED, gain=gain)
    if (units.low == -UNBOUNDED).all() and (units.scale == 1).all() and not units.centre.any():
        inputs = None
    running = quantities if schema.running and own is None and quantities.any() else None
    return _Scalings(inputs, targets, own, running, knee)


@functools.cache
def _takes(method: str, name: str) -> bool:
    return not plugins.is_reference(method) and plugins.takes(method_named(method).load(), name)


def _model_of(spec: Spec, schema: Schema) -> Model:
    outputs = outputs_of(spec, schema)
    own, rank = spec.general("model"), spec.general("lora_rank")
    if own and rank and not plugins.takes(plugins.imported_function(own), "lora_rank"):
        raise InputError(
            f"--lora-rank would not reach {own}: give its factory the arguments encoder and "
            "lora_rank, or drop the flag"
        )
    options = {name: spec.general(name) for name in _OF_THE_NETWORK}
    options["network"] = own or options["network"]
    if spec.tunes_encoder:
        if not schema.encoder:
            raise InputError(f"{own} wraps a pretrained encoder: name one with --encoder")
        options["encoder"] = encoder_of(schema.encoder)
        options |= {"lora_rank": rank, "lora_alpha": spec.general("lora_alpha")}
    shape = (*schema.shape[:-1], inputs_of(spec, schema))
    model = _model(outputs, shape, schema.dtype, **options)
    if spec.needs.features and model.features is None:
        raise InputError(f"{spec.method} needs a model that ends in a dense layer")
    return model


def _loss(name: str, regression: bool) -> Loss | None:
    if plugins.is_reference(name):
        return plugins.imported_function(name)
    if name != "auto" and not regression:
        raise InputError(f"--loss {name} is for regression, and these data have classes")
    return SCORES["squared_error" if name == "auto" else name].function if regression else None


@functools.cache
def _model(
    outputs: int,
    shape: tuple[int, ...],
    kind: str,
    *,
    network: str,
    width: int = 0,
    dtype: str = "float32",
    augment: bool = False,
    init: str = "lecun",
    normalize: str = "none",
    encoder: Any = None,
    lora_rank: int = 0,
    lora_alpha: float = 0.0,
) -> Model:
    if normalize != "none" and (len(shape), shape[-1], kind) != (3, 3, "uint8"):
        raise InputError(f"--normalize needs colour images, not {kind} inputs of shape {shape}")
    if len(shape) != 3 and (augment or network.startswith("resnet")):
        raise InputError(f"--augment and the ResNets need images, not inputs of shape {shape}")
    if plugins.is_reference(network):
        factory = plugins.imported_function(network)
        offered = {"input_shape": shape, "encoder": encoder}
        if lora_rank:
            offered |= {"lora_rank": lora_rank, "lora_alpha": lora_alpha}
        taken = {name: value for name, value in offered.items() if plugins.takes(factory, name)}
        make = functools.partial(factory, outputs, **taken)
        module = (lambda rngs: make(rngs=rngs)) if plugins.takes(factory, "rngs") else make()
        model = networks.as_model(module, jnp.zeros((2, *shape), kind))
    elif encoder:
        from cljax import encoders

        model = encoders.lora(encoder, outputs, rank=lora_rank, alpha=lora_alpha)
    elif network == "linear":
        model = networks.mlp(outputs, depth=0, dtype=dtype)  # type: ignore[arg-type]
    else:
        options = {"init": init} if network in INITIALISED else {}
        model = getattr(networks, network)(outputs, width=width, dtype=dtype, **options)
    if normalize != "none":
        model = networks.with_normalisation(model, *CHANNELS[normalize])
    return networks.with_augmentation(model, networks.crop_and_flip) if augment else model


@functools.cache
def _builder(
    name: str,
    model: Model | int,
    optimizer: tuple[str, str],
    static: tuple[tuple[str, Any], ...],
    stages: int,
    running_targets: bool,
    measures_plasticity: bool,
) -> Callable[..., Learner]:
    """Cached, so that equal recipes are equal to JAX too. With no model, it takes the classes."""

    def build(
        stage: Stage, general: dict[str, Any], own: dict[str, Any], units: _Scalings
    ) -> Learner:
        factory, stage = method_named(name).load(), replace(stage, count=stages)
        parts: list[Any] = [model]
        if not isinstance(model, int):
            parts.append(_optimizer(*optimizer, stage, general))
        if units.own is not None:
            own = own | {"standardize": units.own}
        if plugins.is_reference(name) and plugins.takes(factory, "stage"):
            own = own | {"stage": stage}
        learner = factory(*parts, **dict(static), **own)
        if not isinstance(learner, Learner):
            raise InputError(f"{name} should return a cljax.Learner, not {learner!r:.60}")
        if measures_plasticity and not isinstance(model, int):
            learner = plasticity.measured(learner, model)
        if "average_decay" in general:
            learner = averaged(learner, decay=general["average_decay"])
        if "sharpness" in general:
            learner = sharpened(learner, sharpness=general["sharpness"])
        learner = in_running_units(
            learner, features=units.running, targets=running_targets, knee=units.knee
        )
        return in_units(learner, units.inputs, units.targets)

    return build


def _optimizer(
    name: str, schedule: str, stage: Stage, values: dict[str, Any]
) -> optax.GradientTransformation:
    make = _OPTIMIZERS.get(name) or plugins.imported_function(name)
    rate = values["learning_rate"]
    if schedule != "constant":
        rate = rate * _SCHEDULES[schedule](stage.step / stage.steps)
    options = {"stage": stage} if plugins.takes(make, "stage") else {}
    options |= {"momentum": values["momentum"]} if "momentum" in values else {}
    before = []
    if "clip" in values:
        before.append(
            optax.clip_by_global_norm(jnp.where(values["clip"] > 0, values["clip"], 1e30))
        )
    if "weight_decay" in values:
        before.append(optax.add_decayed_weights(values["weight_decay"]))
    if "l2_init" in values:
        before.append(plasticity.l2_init(values["l2_init"]))
    chained = [*before, make(rate, **options)]
    if "shrink" in values or "perturb" in values:
        chained.append(
            plasticity.shrink_and_perturb(values.get("shrink", 0), values.get("perturb", 0))
        )
    return optax.chain(*chained) if len(chained) > 1 else chained[0]
