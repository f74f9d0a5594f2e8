"""Brings what earlier releases stored to today's formats. It works on plain data alone.

Releases are named by their commits: 7326c1d was the first, and 49c0157 the second.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cljax.io.formats import FORMATS

Json = dict[str, Any]

_UNBOUNDED = 3.4028234663852886e38
_DAY = 86_400
_FREE_PLACE = "\0"
_WIDE = 100
"""Units had no range. They get one so wide, in scales, that only a wild value meets it."""

_VCBML = {"model_inputs": False}
_BEFORE: dict[str, Json] = {
    **dict.fromkeys(("vcbml", "vcbml-delta", "vcbml-map", "vcbml-nor"), _VCBML),
    "osaka": {"buffer_size": 0, "compare": "slow", "modulate": "update"},
    "bomvi": {"means": "two"},
}
"""For a run from before a setting existed, the value under which it behaves as it did."""


def settings(method: str, stored: Mapping[str, Any]) -> Json:
    """Stored settings, and any newer one whose default would change what they mean."""
    return _BEFORE.get(method, {}) | dict(stored)


def starts_at_zero(name: str) -> bool:
    """Whether a state may lack this array, and then has zeros: `vcbml` kept no watch at first."""
    return ".watch." in name


def request(stored: Json) -> Json:
    """A `run.json`. Its "begun" tells a stopped run of format 1 how to go on as it began."""
    values = settings(stored["method"], stored["settings"])
    if stored["format"] > 1:
        return stored | {"settings": values}
    begun = {"numbered": not values.get("name_classes"), "scaled": "problem" in _parent(stored)}
    found = stored | {"settings": values, "begun": begun}
    found["spare_outputs"] = values.get("spare_classes", 0)
    if begun["scaled"]:
        found["schema"] = with_scalings(schema(stored["schema"]), _parent(stored)["problem"])
    return found


def numbered_name(name: str, classes: Sequence[int], every: Sequence[int]) -> str:
    """What a run of format 1 called a split of adjoining classes, unless told to name them."""
    adjoin = every.index(classes[-1]) - every.index(classes[0]) == len(classes) - 1
    return f"classes {classes[0]}-{classes[-1]}" if adjoin else name


def schema(stored: Mapping[str, Any]) -> Json:
    """In format 1, a table's features stood column by column, and there were no units."""
    if stored["format"] > 1:
        return dict(stored)
    columns, width = [], 0
    for column in stored["columns"]:
        count = len(column["categories"])
        if column["kind"] in ("number", "date"):
            phases = (6 if column["clock"] else 4) if column["kind"] == "date" else 0
            count = 1 + phases + column["gaps"]
        columns.append(column | {"places": list(range(width, width + count))})
        width += count
    used = {stored["label"], *(column["name"] for column in columns)}
    passed_over = [name for name in stored["header"] if name not in used]
    found = {"columns": columns, "table_width": width, "passed_over": passed_over}
    return dict(stored) | found | {"format": FORMATS["schema"]}


def results(stored: Json) -> Json:
    """A `results.json`, with the schema and the spare room that today's would hold."""
    values = settings(stored["method"], stored["config"])
    if stored.get("schema", {}).get("format", 1) > 1:
        return stored | {"config": values}
    problem = stored["problem"]
    found = schema(stored["schema"]) if "schema" in stored else _first_schema(problem, values)
    standardize = values.get("standardize", problem.get("running", False))
    found["options"] = found["options"] | {"standardize": standardize}
    needed = len(problem["class_names"])
    room = {"spare_inputs": 0, "spare_outputs": problem["outputs"] - needed if needed else 0}
    changes = {"schema": with_scalings(found, problem), "problem": problem | room}
    return stored | changes | {"config": values}


def with_scalings(found: Json, problem: Mapping[str, Any]) -> Json:
    """A schema with the units that the "problem" of a run of format 1 gives."""
    shape, units = found["shape"], {}
    if found["dtype"] == "float32":
        is_image = len(shape) == 3 and found["options"].get("inputs") in (None, "auto", "images")
        units["units"] = _units(problem["input_scaling"], 1 if is_image else shape[-1], _WIDE)
    if found["options"]["regression"]:
        units["target_units"] = _units(problem["target_scaling"], problem["outputs"], math.inf)
    empty = _units(None, 0, math.inf)
    return found | {"units": empty} | units | {"running": problem.get("running", False)}


def first_problem(data: Any, *, descends: bool) -> Json:
    """The scalings that a run of format 1 took from its first `Dataset`, and never stored."""
    import numpy as np  # The command line uses this module before NumPy has loaded.

    own = data.schema
    rows = np.flatnonzero(data.split == 0)
    rows = rows[:: -(-len(rows) * data.x[0].size // 2**24)]

    def moments(values: Any, by_feature: bool) -> Any:
        sample = values[rows].astype(float).reshape(-1, values.shape[-1] if by_feature else 1)
        return np.array([sample.mean(0), np.where(np.ptp(sample, axis=0) > 0, sample.std(0), 1)])

    inputs = np.array([[0.0], [1.0]])
    is_fixed = own.options.standardize and not own.running
    if is_fixed and own.quantities.any():
        inputs = moments(data.x, by_feature=data.x.ndim <= 3)
    if own.table_width or own.encoded_width:
        inputs = np.where(own.quantities, inputs, [[0.0], [1.0]])
    if own.encoded_width and (descends or own.shape != (own.encoder["size"],)):
        inputs[1, : own.encoded_width] = 1 / math.sqrt(own.encoder["size"])
    is_scaled = (inputs != [[0.0], [1.0]]).any()
    targets = moments(data.targets, True).tolist() if is_fixed and own.regression else None
    return {
        "input_scaling": inputs.tolist() if is_scaled else None,
        "target_scaling": targets,
        "outputs": len(own.target_units),
        "running": own.running,
    }


def model(header: Json, arrays: dict[str, Any]) -> tuple[Json, dict[str, Any]]:
    """A model's file. Format 1 was a `Classifier`'s, with a scaler and a reader of its own."""
    if arrays["format"] > 1:
        return header, arrays
    parameters = {n: v for n, v in header["parameters"].items() if n != "spare_categories"}
    stepping, encoder = header["stepping"], header["encoder"]
    labels = header["labels"] if header["labels"] is not None else _plain(arrays["labels"])
    values = header["settings"] | {"encoder": encoder["name"] if encoder else ""}
    values |= {n: _as_flag(v) for n, v in parameters.items() if n in values and v is not None}
    found, shifts = _classifier_schema(header, arrays, sums="optimizer" not in values)
    found["options"] |= {"standardize": parameters.get("standardize", True)}
    spec = {
        "method": parameters.pop("method"),
        "settings": values,
        "fitted": ["epochs"] if "epochs" in values and not parameters.get("epochs") else [],
        "spare_outputs": stepping["outputs"] - len(labels),
    }
    kept = {name: array for name, array in arrays.items() if name.startswith("state/")}
    if 0 < len(arrays.get("waiting/y", ())) < 32:
        kept["early/x"] = (arrays["waiting/x"] - shifts).astype("float32")
        kept["early/y"] = arrays["waiting/y"].astype("int32")
    new = {"spec": spec, "schema": found | {"labels": labels}, "parameters": parameters}
    position = {"seed": parameters.get("random_state") or 0, "stages": stepping["calls"]}
    return new | position | {"steps": 0, "solved": True}, kept


def _parent(stored: Json) -> Json:
    return stored.get("parent") or {}


def _first_schema(problem: Mapping[str, Any], values: Json) -> Json:
    """7326c1d stored no schema. Its tables held only numbers."""
    names, means = problem["columns"] or (), (problem["input_scaling"] or [()])[0]
    fills = dict(zip(names, means, strict=False))
    options = {name: values[name] for name in ("label_column", "decimal") if name in values}
    return {
        "format": FORMATS["schema"],
        **{name: problem[name] for name in ("shape", "dtype", "class_names", "stretched")},
        "columns": [{"name": n, "places": [i], "fill": fills.get(n)} for i, n in enumerate(names)],
        "table_width": len(names),
        "options": options | {"regression": problem["regression"]},
        "counted": len(problem["shape"]) == 3 and max(means, default=0) > 8,
    }


def _units(scaling: Sequence[Sequence[float]] | None, width: int, reach: float) -> Json:
    """From means and deviations: one for each feature, or one for all."""
    centre, scale = (list(each) * (width // len(each)) for each in scaling or ([0.0], [1.0]))
    reaches = [(reach if scaling else math.inf) * each for each in scale]
    return {
        "centre": centre,
        "scale": scale,
        "low": [max(c - r, -_UNBOUNDED) for c, r in zip(centre, reaches, strict=True)],
        "high": [min(c + r, _UNBOUNDED) for c, r in zip(centre, reaches, strict=True)],
        "rows": 32,
        "linear": True,
    }


def _classifier_schema(header: Json, arrays: dict[str, Any], *, sums: bool) -> tuple[Json, Any]:
    """Also what is now taken from each feature first, since the scaler worked in float64."""
    import numpy as np

    reading, stepping, encoder = header["reading"], header["stepping"], header["encoder"]
    marks, count, mean, centre, unit = (
        arrays[f"scaler/{name}"] for name in ("marks", "count", "mean", "centre", "unit")
    )
    found: Json = schema(header["schema"]) | {
        "encoder": encoder,
        "counts": [],
        "sizes": [],
        "notes": [],
    }
    found |= {"shape": stepping["shape"], "dtype": stepping["dtype"], "label": ""}
    found |= {"class_names": [], "header": reading["names"], "numbered": False}
    found["options"] = found["options"] | {"ordered": False}
    shifts = np.zeros(len(marks))
    if reading["kind"] == "texts":
        found |= {"columns": [{"name": "text", "kind": "text"}], "modality": "text"}
    elif reading["kind"] == "numbers":
        shifts = np.where(marks & (abs(centre) > 2**8 * unit), centre, 0)
        if reading["names"] or reading["gaps"]:
            found |= _numeric_table(reading, shifts)
        else:
            found |= {"counted": True, "origins": shifts.tolist() if shifts.any() else []}
    encoded = len(marks) - found["table_width"] if encoder else 0
    found["columns"] = [_filled(each, (mean - shifts)[encoded:]) for each in found["columns"]]

    centre, scale = centre - shifts, np.where(np.isinf(unit), 1, unit)
    if reading["pixels"]:
        scale = 255 * scale
    if encoder and encoder.get("normalize") and (not sums or len(marks) > encoder["size"]):
        scale[:encoded] = 1 / math.sqrt(encoder["size"])
    reach = np.where(np.isinf(unit), 0, (_WIDE if sums else 10) * scale)
    reach = np.where(marks, np.where(count > 0, reach, -_UNBOUNDED), _UNBOUNDED)
    bounds = {"low": (centre - reach).tolist(), "high": (centre + reach).tolist()}
    units = _units([centre.tolist(), scale.tolist()], len(marks), 0) | bounds
    return found | {
        "units": units if stepping["dtype"] == "float32" else _units(None, 0, 0)
    }, shifts


def _numeric_table(reading: Json, shifts: Any) -> Json:
    """Numbers came first, and then a feature for each column that had begun with gaps."""
    width, gaps = reading["width"], reading["gaps"]
    names = reading["names"] or [str(number + 1) for number in range(width)]
    columns = [
        {
            "name": name,
            "kind": "number",
            "places": [index, width + gaps.index(index)] if index in gaps else [index],
            "gaps": index in gaps,
            "origin": float(shifts[index]),
        }
        for index, name in enumerate(names)
    ]
    return {"columns": columns, "table_width": width + len(gaps), "header": names}


def _filled(column: Json, means: Any) -> Json:
    """A gap took the mean so far, and categories had free places, which now stay unused."""
    if column["kind"] in ("number", "date"):
        per_unit = _DAY if column["kind"] == "date" else 1
        return column | {"fill": float(means[column["places"][0]]) * per_unit}
    taken = [name for name in column.get("categories", ()) if not name.startswith(_FREE_PLACE)]
    return column | {"categories": taken, "places": column.get("places", [])[: len(taken)]}


def _plain(labels: Any) -> list[Any]:
    """An array of labels, in the form that a schema stores."""
    if labels.dtype.kind == "M":
        return [{"datetime64": str(label)} for label in labels]
    if labels.dtype.kind == "S":
        return [{"bytes": label.hex()} for label in labels.tolist()]
    return labels.tolist()


def _as_flag(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value
