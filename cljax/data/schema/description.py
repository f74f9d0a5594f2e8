"""Says in a few lines what a schema has made of a user's data."""

from collections.abc import Sequence

from cljax.checks import listed
from cljax.data.schema.form import Column, Form
from cljax.data.splits import SPLITS

_MOST_NOTES = 12
_PLURALS = {"number": "numbers", "category": "categories", "date": "dates", "image": "images"}


def described(
    form: Form,
    class_names: Sequence[str],
    counts: Sequence[int],
    sizes: Sequence[tuple[str, int, int, int]],
    notes: Sequence[str],
) -> str:
    """The text of `Schema.describe`, from the schema's attributes of these names."""
    lines = [
        ("label", _label_described(form, class_names, counts)),
        ("inputs", _inputs_described(form)),
    ]
    if sizes:
        lines.insert(0, ("data", listed([_sizes_described(*each) for each in sizes])))
    lines += [("note", note) for note in notes[:_MOST_NOTES]]
    if len(notes) > _MOST_NOTES:
        lines.append(("note", f"and {len(notes) - _MOST_NOTES} more"))
    text = "\n".join(f"{key + ':':<8}{value}" for key, value in lines)
    return text.encode(errors="backslashreplace").decode()  # A file's name may not be UTF-8.


def _label_described(form: Form, class_names: Sequence[str], counts: Sequence[int]) -> str:
    column = f"column {form.label!r}, " if form.label else ""
    if form.regression:
        return f"{column}a quantity"
    if form.several:
        column += "any number of "
    by_name = dict(zip(class_names, counts, strict=False))
    each = [f"{n} ({by_name[n]:,})" if by_name.get(n) else n for n in class_names]
    if len(each) <= 10:
        return f"{column}{len(each)} classes: {listed(each, 10)}"
    text = f"{column}{len(each):,} classes: {listed(each, 4)}"
    if present := [count for count in counts if count]:
        text += f", with {min(present):,} to {max(present):,} examples each"
    return text


def _inputs_described(form: Form) -> str:
    if not form.columns:
        if form.modality:
            return "images, for the encoder"
        kind = "images" if form.images else "ids" if form.dtype == "int32" else "arrays"
        return f"{kind} of {'x'.join(map(str, form.shape))} {form.dtype}"
    groups: dict[str, list[str]] = {}
    for column in form.columns:
        groups.setdefault(column.kind, []).append(_column_described(column))
    return "; ".join(f"{_PLURALS.get(k, k)} {listed(names)}" for k, names in groups.items())


def _sizes_described(name: str, *sizes: int) -> str:
    parts = [f"{size:,} {split}" for size, split in zip(sizes, SPLITS, strict=True) if size]
    return f"{name} ({', '.join(parts)})"


def _column_described(column: Column) -> str:
    details = []
    if column.categories:
        details.append(f"{len(column.categories)} values")
    if column.order:
        details.append(f"{column.order} first")
    if column.gaps:
        details.append("with gaps")
    if column.kind == "number" and column.origin:
        details.append(f"less {column.origin:.17g}")
    return f"{column.name} ({', '.join(details)})" if details else column.name
