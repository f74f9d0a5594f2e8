"""`Spec`: a method, its settings, a network and an encoder, as plain data. It imports no JAX."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cljax.checks import InputError, Kind
from cljax.methods.registry import method_named
from cljax.model.defaults import OWN, Benchmark, Values
from cljax.model.resolution import mixing_for, resolved
from cljax.model.settings import GENERAL, OWN_DATA, flag, named, settings_of
from cljax.plugins import Needs, imported_function, is_reference, takes

_LEAST_STEPS = 300
_SMALLEST_TESTED = 10
_BY_EPOCHS = ("epochs", "mixing")
"""The settings that are chosen again for each new lot of data, unless they were given."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that builds a learner, given a schema.

    Attributes:
        settings: The value of every setting. None is still to be chosen from the data.
        fitted: The settings that were chosen from the data.
        spare_inputs, spare_outputs: The state's room for features and classes that are yet to
            come, so that not every new one compiles the learner again.
        stage_count: The stages that it has taken or is to take, for which a method may keep room.
    """

    method: str
    settings: Values
    fitted: list[str] = field(default_factory=list)
    spare_inputs: int = 0
    spare_outputs: int = 0
    stage_count: int = 1

    @classmethod
    def of(cls, method: str, given: Values) -> "Spec":
        """For a user's own data, with the settings that are not `given` at their defaults."""
        preset = OWN[method_named(method).family]
        return Spec(method=method, settings=resolved(method, preset, given))

    @classmethod
    def stored(cls, where: object, stored: dict[str, Any], *, allow_import: bool) -> "Spec":
        """That of a file. A setting that is newer than the file has its default."""
        check_trusted(where, stored["method"], stored["settings"], allow_import)
        table = settings_of(stored["method"], own_data=True)
        values = {n: stored["settings"].get(n, each.default) for n, each in table.items()}
        return replace(Spec(**stored), settings=values)

    @property
    def preset(self) -> Benchmark:
        return OWN[self.family]

    @property
    def swept(self) -> Sequence[str]:
        """The settings in which runs that share its programs differ."""
        return ()

    @property
    def family(self) -> str:
        return method_named(self.method).family

    @property
    def needs(self) -> Needs:
        return method_named(self.method).needs

    @property
    def in_time(self) -> bool:
        return method_named(self.method).in_time

    @functools.cached_property
    def code(self) -> list[str]:
        """The user's own code that it names."""
        return _code_in(self.method, self.settings)

    @property
    def room(self) -> dict[str, Any]:
        """The fields that say how much room the state keeps."""
        names = "spare_inputs", "spare_outputs", "stage_count"
        return {name: getattr(self, name) for name in names}

    @property
    def tunes_encoder(self) -> bool:
        """Whether the encoder is part of the network, whose inputs are then tokens or pixels."""
        if own := self.general("model"):
            return takes(imported_function(own), "encoder")
        return bool(self.general("lora_rank"))

    @property
    def ordered(self) -> bool:
        """Whether rows come in order of time, so that units may follow only the rows so far."""
        return self.family == "stream" and self.general("order") == "given"

    @functools.cached_property
    def sums(self) -> bool:
        """Whether its learner keeps sums, to which examples can be added in any order."""
        is_direct = self.needs.one_pass and not self.needs.optimizer
        return self.family == "stream" and is_direct and not self.in_time

    def general(self, name: str) -> Any:
        """A general setting. It has its default if the method lacks it, or uses its name."""
        if name in self.settings and name not in method_named(self.method).settings:
            return self.settings[name]
        return (GENERAL[self.family].get(name) or OWN_DATA[name]).default

    def of_kind(self, kind: Kind) -> Values:
        """The general settings of any of these kinds."""
        return {name: self.general(name) for name in named(kind, self.family)}

    def with_stages(self, count: int) -> Self:
        """With room for at least so many stages."""
        return replace(self, stage_count=max(self.stage_count, count))

    def with_settings(self, values: Values) -> Self:
        return replace(self, settings=self.settings | values)

    def reading(self) -> Values:
        """The options with which `cljax.data.read` reads a user's first sources."""
        found: Values = self.of_kind(Kind.READS) | {"ordered": self.ordered}
        for name in ("category_columns", "ignore_columns", "label_columns"):
            found[name] = [word for word in found[name].split(",") if word]
        found["image_size"] = 0 if self.general("encoder") else self.general("image_size")
        if self.family == "episodic":
            ways = max(self.settings["ways"], self.general("test_ways"))
            return found | {"split_by": "class", "ways": ways}
        # A learner of sums gets its test examples back once it has been tested.
        smallest = 2 if self.sums else _SMALLEST_TESTED
        share = self.general("test_share")
        return found | {"split_by": "example", "test_share": share, "smallest_tested": smallest}

    def later_reading(self) -> Values:
        """The same for later sources, less the options that their schema has settled."""
        settled = named(Kind.FIXED, self.family)
        return {name: value for name, value in self.reading().items() if name not in settled}

    def fitted_to(self, shape: Sequence[int], examples: float, epochs: int = 0) -> Self:
        """Chooses the settings that were left to the data.

        Args:
            shape: Of one input.
            examples: How many the smallest stage has.
            epochs: The passes, if they are not given. With 0, enough for 300 steps.
        """
        if not self.needs.optimizer:
            return self
        values = self.settings
        is_large_image = len(shape) == 3 and min(shape[:2]) >= 16
        network = values["network"] or ("conv4" if is_large_image else "mlp")
        found: Values = {"network": network, "width": 100 if network == "mlp" else 32}
        if self.family == "stream":
            steps = math.ceil(examples / values["batch_size"])
            is_open = values["epochs"] is None or "epochs" in self.fitted
            found["epochs"] = (epochs or math.ceil(_LEAST_STEPS / steps)) if is_open else None
            found["mixing"] = mixing_for(found["epochs"] or values["epochs"])
        again = [name for name in _BY_EPOCHS if name in self.fitted]
        chosen = {n: v for n, v in found.items() if values.get(n, "") is None or n in again}
        if all(values[name] == value for name, value in chosen.items()):
            return self
        return replace(self.with_settings(chosen), fitted=sorted({*self.fitted, *chosen}))

    def inherited(self) -> Values:
        """What later data take from these settings: all but how its own data were cut."""
        table = settings_of(self.method, own_data=True)
        values = {
            name: value[-1] if isinstance(value, list) else value
            for name, value in self.settings.items()
            if name in table and not table[name].is_(Kind.CUTS)
        }
        if not self.ordered:
            values.pop("order", None)
        return values | {name: None for name in _BY_EPOCHS if name in self.fitted}

    def continued(self, given: Values) -> "Spec":
        """The spec for later data, with some settings changed."""
        values = resolved(self.method, OWN[self.family], given, earlier=self.inherited())
        later = Spec(method=self.method, settings=values)
        self.check_continues_as(later)
        return later

    def check_continues_as(self, later: "Spec") -> None:
        """Refuses settings under which a state of this spec would mean something else."""
        for name, setting in settings_of(self.method, own_data=True).items():
            old = self.settings[name]
            if setting.is_(Kind.FIXED) and old != later.settings[name]:
                raise InputError(f"a model cannot go on with another {flag(name)} than {old!r}")
        if later.general("test_split") != "test":
            raise InputError(
                "earlier runs keep only test examples, so there is no --test-split val"
            )
        if later.general("encoder") and later.general("scenario") not in ("whole", "splits"):
            raise InputError("a model with an encoder goes on with --scenario whole or splits")


def check_trusted(where: object, method: str, settings: Values, allow_import: bool) -> None:
    """Refuses what is stored if it names code that the user has not allowed to be imported."""
    if (code := _code_in(method, settings)) and not allow_import:
        raise InputError(
            f"{where} needs {', '.join(code)}: if you trust it, pass allow_import=True, which on "
            "the command line is --allow-import"
        )


def _code_in(method: str, settings: Values) -> list[str]:
    texts = [method, *(settings.get(name) for name in named(Kind.CODE, "stream"))]
    return [text for text in texts if isinstance(text, str) and is_reference(text)]
