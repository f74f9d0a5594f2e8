"""Settings that come from a stored run or a file of flags. This module does not import JAX."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cljax.checks import InputError, Kind
from cljax.experiment.config import Config, resolve
from cljax.experiment.presets import OWN_NAME
from cljax.io import migrations, stored_models
from cljax.methods.registry import method_named
from cljax.model.defaults import Values
from cljax.model.settings import flag, settings_of
from cljax.model.spec import Spec
from cljax.plugins import is_reference


def resolve_over(earlier: Mapping[str, Any], **typed: Any) -> Config:
    """`resolve`, where what is not typed comes from a stored request or from a file of flags."""
    given, sweep, method = typed["given"], typed["sweep"], typed["method"]
    if "flags" in earlier:
        flags = dict(earlier["flags"])
        names = {"benchmark": "benchmark", "budget": "budget", "data": "sources", "seeds": "seeds"}
        request = {own: flags.pop(name) for name, own in names.items() if name in flags}
        for name in {"sources", "seeds"} & request.keys():
            request[name] = request[name] if isinstance(request[name], list) else [request[name]]
        stored_sweep = {n.replace("-", "_"): v for n, v in flags.pop("sweep", {}).items()}
        for name, setting in settings_of(method, own_data=True).items():
            if setting.rule.type is str and type(flags.get(name)) is int:  # A seed or an angle.
                flags[name] = str(flags[name])
        typed["given"] = {name: v for name, v in flags.items() if name not in sweep} | given
    elif earlier:
        request = {name: earlier[name] for name in ("benchmark", "budget", "seeds")}
        request["sources"], stored_sweep = earlier.get("sources", []), earlier["sweep"]
        request["parent"] = earlier.get("parent")
    else:
        return resolve(**typed)
    if {"benchmark", "sources"} & typed.keys():
        request = {name: v for name, v in request.items() if name not in ("benchmark", "sources")}
    table = settings_of(method)
    typed["sweep"] = sweep or {n: v for n, v in stored_sweep.items() if n in table.keys() - given}
    if "settings" not in earlier:
        return resolve(**request | typed)
    kept = earlier["settings"]
    if method != earlier["method"]:  # Its own settings come from its presets, unless shared.
        fresh = resolve(**request | typed).settings
        own = method_named(method).variant | method_named(method).suggested
        kept = fresh | kept | {name: fresh[name] for name in own}
    config = resolve(**request | typed, earlier=kept)
    config = replace(config, fitted=[n for n in earlier.get("fitted", ()) if n not in given])
    if begun := earlier.get("begun"):
        config = replace(config, begun=begun, spare_outputs=earlier["spare_outputs"])
    typed_code = {method, *(v for v in given.values() if isinstance(v, str))}
    if untyped := [reference for reference in config.code if reference not in typed_code]:
        raise InputError(f"that run uses the code {untyped[0]}: if you trust it, give its flag too")
    return config


def request_of(results: dict[str, Any]) -> dict[str, Any]:
    """The request that gives some results again, with a sweep's winner in place of the sweep."""
    request = {name: results[name] for name in ("method", "benchmark", "seeds")}
    request |= {"sources": results.get("sources", []), "budget": results["config"]["budget"]}
    request |= {name: results[name] for name in ("fitted", "parent") if name in results}
    values = migrations.settings(results["method"], results["config"])
    return request | {"settings": values, "sweep": {}}


def stored_config(request: Mapping[str, Any]) -> Config:
    """That of a finished run. It may be older than some settings."""
    table = settings_of(request["method"], bool(request["sources"]))
    values = {name: request["settings"].get(name, each.default) for name, each in table.items()}
    return Config(**{**request, "settings": values})


def request_after(model: Path, typed_method: str | None) -> dict[str, Any]:
    """What a run that goes on from a MODEL takes from it: all but how its own data were cut."""
    if model.is_dir():
        results = stored_models.read_results(model)
        seeds, budget = results["seeds"], results["config"]["budget"]
        header = stored_models.header_of_run(results, seeds[0])
    else:
        header = stored_models.read_file(model, arrays=False)[0]
        seeds, budget = [header["seed"]], "cpu"
    method = header["spec"]["method"]
    if typed_method not in (None, method):
        raise InputError(f"{model} goes on with {method}: drop --method")
    request = {"method": method, "benchmark": OWN_NAME, "budget": budget, "seeds": seeds}
    if is_reference(method) and not typed_method:  # It is imported only once its flag is typed.
        return request
    spec = Spec.stored(model, header["spec"], allow_import=True)
    return request | {"settings": spec.inherited(), "sweep": {}}


def changed_settings(method: str, stored: Values, wanted: Values) -> list[str]:
    """How stored settings differ from those that are wanted."""
    stored = migrations.settings(method, stored)
    return [
        f"{flag(name)} was {old}, not {wanted[name]}"
        for name, setting in settings_of(method, "scenario" in wanted).items()
        if not setting.is_(Kind.ROUNDING)
        and (old := stored.get(name, setting.default)) != wanted[name]
    ]
