"""The ONNX form of each JAX primitive that predictions apply to their inputs.

A rule takes the graph, the primitive's equation and its operands, and returns its result.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cljax.portable.graph import Graph, Shape, Value, held_as, integers, is_known, no_onnx_form

Rule = Callable[..., Any]

_ELEMENTWISE = {
    "abs": "Abs", "add": "Add", "add_any": "Add", "and": "And", "asinh": "Asinh", "ceil": "Ceil",
    "copy": "Identity", "cos": "Cos", "div": "Div", "eq": "Equal", "erf": "Erf", "exp": "Exp",
    "floor": "Floor", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "log": "Log",
    "logistic": "Sigmoid", "lt": "Less", "max": "Max", "min": "Min", "mul": "Mul", "neg": "Neg",
    "not": "Not", "or": "Or", "pow": "Pow", "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt",
    "stop_gradient": "Identity", "sub": "Sub", "tanh": "Tanh",
}  # fmt: skip


def _shapes(equation: Any) -> list[Shape]:
    """Those of the operands, and then that of the result."""
    return [atom.aval.shape for atom in (*equation.invars, *equation.outvars)]


def _number(equation: Any, value: float) -> np.ndarray:
    """A constant of the first operand's type."""
    return np.array(value, held_as(equation.invars[0].aval.dtype))


def _picked(shape: Shape, axes: Sequence[int]) -> list[Any]:
    return [shape[axis] for axis in axes]


def _other_axes(shape: Shape, *taken: int) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in taken]


def _elementwise(operator: str, graph: Graph, equation: Any, *operands: Value) -> Value:
    return graph.node(operator, *operands)


def _selected(graph: Graph, equation: Any, which: Value, *cases: Value) -> Value:
    if equation.invars[0].aval.dtype != bool:
        raise no_onnx_form("a choice among more than two arrays")
    if equation.outvars[0].aval.dtype != bool:
        return graph.node("Where", which, cases[1], cases[0])
    otherwise = graph.node("And", graph.node("Not", which), cases[0])
    return graph.node("Or", graph.node("And", which, cases[1]), otherwise)


def _reduced(operator: str, graph: Graph, equation: Any, x: Value) -> Value:
    axes, are_truths = equation.params["axes"], equation.outvars[0].aval.dtype == bool
    x = graph.cast(x, np.int32) if are_truths else x
    x = graph.node(operator, x, integers(axes), keepdims=0, noop_with_empty_axes=1)
    return graph.cast(x, bool) if are_truths else x


def _position(operator: str, graph: Graph, equation: Any, x: Value) -> Value:
    x = graph.cast(x, np.int32) if equation.invars[0].aval.dtype == bool else x
    found = graph.node(operator, x, axis=equation.params["axes"][0], keepdims=0)
    return graph.cast(found, equation.params["index_dtype"])


def _running_sum(graph: Graph, equation: Any, x: Value) -> Value:
    params = equation.params
    return graph.node("CumSum", x, integers(params["axis"]), reverse=int(params["reverse"]))


def _reshaped(graph: Graph, equation: Any, x: Value) -> Value:
    old, new = _shapes(equation)
    if equation.primitive.name == "reshape" and (order := equation.params["dimensions"]):
        x, old = graph.transpose(x, order), _picked(old, order)
    return graph.reshape(x, old, new)


def _spread(graph: Graph, x: Value, old: Shape, new: Shape, axes: Sequence[int]) -> Value:
    """Broadcasts `x`, whose axes become these axes of the result."""
    sizes = dict(zip(axes, old, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(new)))
    x = graph.reshape(x, old, aligned)
    return x if aligned == tuple(new) else graph.node("Expand", x, graph.shape(new))


def _broadcast(graph: Graph, equation: Any, x: Value) -> Value:
    old, new = _shapes(equation)
    return _spread(graph, x, old, new, equation.params["broadcast_dimensions"])


def _counting(graph: Graph, equation: Any) -> Value:
    shape, axis = equation.params["shape"], equation.params["dimension"]
    end = graph.reshape(graph.shape([shape[axis]]), [1], [])
    steps = graph.cast(graph.node("Range", integers(0), end, integers(1)), equation.params["dtype"])
    return _spread(graph, steps, [shape[axis]], shape, [axis])


def _sliced(graph: Graph, equation: Any, x: Value) -> Value:
    starts, ends = equation.params["start_indices"], equation.params["limit_indices"]
    axes, steps = range(len(starts)), equation.params["strides"] or [1] * len(starts)
    return graph.node("Slice", x, *map(graph.shape, (starts, ends, axes, steps)))


def _split(graph: Graph, equation: Any, x: Value) -> list[Value]:
    axis = integers([equation.params["axis"]])
    edges = itertools.pairwise([0, *itertools.accumulate(equation.params["sizes"])])
    return [graph.node("Slice", x, graph.shape([a]), graph.shape([b]), axis) for a, b in edges]


def _stacked(graph: Graph, equation: Any, *parts: Value) -> Value:
    axis = equation.params["axis"]
    lifted = [graph.node("Unsqueeze", part, integers([axis])) for part in parts]
    return graph.node("Concat", *lifted, axis=axis)


def _unstacked(graph: Graph, equation: Any, x: Value) -> list[Value]:
    indices, axis = range(len(equation.outvars)), equation.params["axis"]
    return [graph.node("Gather", x, integers(index), axis=axis) for index in indices]


def _padded(graph: Graph, equation: Any, x: Value, filler: Value) -> Value:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    if any(between):
        raise no_onnx_form("padding between elements")
    return graph.node("Pad", x, graph.shape([*before, *after]), filler)


def _gathered(graph: Graph, equation: Any, x: Value, indices: Value) -> Value:
    """Indexing in which each axis is indexed or whole. Indices are clipped."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, index_shape, result = _shapes(equation)
    paired, indexed = numbers.operand_batching_dims, numbers.start_index_map
    whole = _other_axes(shape, *paired, *indexed)
    if _picked(sizes, whole) != _picked(shape, whole):
        raise no_onnx_form("indexing that also cuts another axis")
    if set(indexed) != set(numbers.collapsed_slice_dims):
        raise no_onnx_form("windows at computed places")

    paired_indices = numbers.start_indices_batching_dims
    index_order = [*paired_indices, *_other_axes(index_shape, *paired_indices)]
    indices = graph.cast(graph.transpose(indices, index_order), np.int64)
    last = graph.shape([shape[axis] - 1 for axis in indexed])
    indices = graph.node("Min", graph.node("Max", indices, integers(0)), last)
    x = graph.transpose(x, [*paired, *indexed, *whole])
    found = graph.node("GatherND", x, indices, batch_dims=len(paired))

    index_places = _other_axes(result, *numbers.offset_dims)
    places = [*_picked(index_places, index_order[:-1]), *numbers.offset_dims]
    return graph.transpose(found, np.argsort(places).tolist())


def _added_at(graph: Graph, equation: Any, x: Value, indices: Value, updates: Value) -> Value:
    """`x.at[indices].add(updates)`, where each axis is indexed or whole."""
    numbers, (shape, _, update_shape, _) = equation.params["dimension_numbers"], _shapes(equation)
    indexed, windows = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    whole = _other_axes(shape, *indexed)
    if _picked(shape, whole) != _picked(update_shape, windows):
        raise no_onnx_form("sums into windows at computed places")
    order = [*indexed, *whole]
    updates = graph.transpose(updates, [*_other_axes(update_shape, *windows), *windows])
    indices = graph.cast(indices, np.int64)
    x = graph.node("ScatterND", graph.transpose(x, order), indices, updates, reduction="add")
    return graph.transpose(x, np.argsort(order).tolist())


def _product(graph: Graph, equation: Any, left: Value, right: Value) -> Value:
    """Each side becomes a stack of matrices."""
    (left_inner, right_inner), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left_shape, right_shape, result = _shapes(equation)
    rows = _other_axes(left_shape, *left_inner, *left_batch)
    columns = _other_axes(right_shape, *right_inner, *right_batch)
    dtype = held_as(equation.outvars[0].aval.dtype)

    def matrices(
        x: Value, kind: Any, batch: Shape, first: Shape, second: Shape
    ) -> tuple[Value, Shape]:
        if held_as(kind.dtype) != dtype:
            x = np.asarray(x, dtype) if is_known(x) else graph.cast(x, dtype)
        order = [*batch, *first, *second]
        height, width = (math.prod(_picked(kind.shape, axes)) for axes in (first, second))
        shape = [*_picked(kind.shape, batch), height, width]
        return graph.reshape(graph.transpose(x, order), _picked(kind.shape, order), shape), shape

    left, left_shape = matrices(left, equation.invars[0].aval, left_batch, rows, left_inner)
    right, right_shape = matrices(right, equation.invars[1].aval, right_batch, right_inner, columns)
    product = graph.node("MatMul", left, right)
    return graph.reshape(product, [*left_shape[:-1], right_shape[-1]], result)


def _pads(padding: Sequence[Sequence[int]]) -> list[int]:
    return [int(pair[side]) for side in (0, 1) for pair in padding]


def _convolved(graph: Graph, equation: Any, x: Value, kernel: Value) -> Value:
    params = equation.params
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1:
        raise no_onnx_form("a transposed convolution")
    layout = params["dimension_numbers"]
    found = graph.node(
        "Conv",
        graph.transpose(x, layout.lhs_spec),
        graph.transpose(kernel, layout.rhs_spec),
        strides=params["window_strides"],
        pads=_pads(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(found, np.argsort(layout.out_spec).tolist())


def _pooled(graph: Graph, equation: Any, x: Value) -> Value:
    """The maximum in each window. The axes that have no window become the batch."""
    params, (shape, result) = equation.params, _shapes(equation)
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        raise no_onnx_form("dilated pooling")
    steps = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    axes = [axis for axis, step in enumerate(steps) if step != (1, 1, (0, 0))]
    order = [*_other_axes(shape, *axes), *axes]
    count = math.prod(_picked(shape, _other_axes(shape, *axes)))
    x = graph.transpose(x, order)
    x = graph.reshape(x, _picked(shape, order), [count, 1, *_picked(shape, axes)])
    window = {
        "kernel_shape": _picked(params["window_dimensions"], axes),
        "strides": _picked(params["window_strides"], axes),
        "pads": _pads(_picked(params["padding"], axes)),
    }
    x = graph.node("MaxPool", x, **window)
    x = graph.reshape(x, [count, 1, *_picked(result, axes)], _picked(result, order))
    return graph.transpose(x, np.argsort(order).tolist())


RULES: dict[str, Rule] = {
    **{name: functools.partial(_elementwise, form) for name, form in _ELEMENTWISE.items()},
    "erfc": lambda g, e, x: g.node("Sub", _number(e, 1), g.node("Erf", x)),
    "integer_pow": lambda g, e, x: g.node("Pow", x, _number(e, e.params["y"])),
    "is_finite": lambda g, e, x: g.node("Less", g.node("Abs", x), _number(e, np.inf)),
    "log1p": lambda g, e, x: g.node("Log", g.node("Add", x, _number(e, 1))),
    "ne": lambda g, e, a, b: g.node("Not", g.node("Equal", a, b)),
    "rsqrt": lambda g, e, x: g.node("Reciprocal", g.node("Sqrt", x)),
    "square": lambda g, e, x: g.node("Mul", x, x),
    "convert_element_type": lambda g, e, x: g.cast(x, e.params["new_dtype"]),
    "select_n": _selected,
    # Over axes.
    "argmax": functools.partial(_position, "ArgMax"),
    "argmin": functools.partial(_position, "ArgMin"),
    "cumsum": _running_sum,
    "reduce_and": functools.partial(_reduced, "ReduceMin"),
    "reduce_max": functools.partial(_reduced, "ReduceMax"),
    "reduce_min": functools.partial(_reduced, "ReduceMin"),
    "reduce_or": functools.partial(_reduced, "ReduceMax"),
    "reduce_sum": functools.partial(_reduced, "ReduceSum"),
    # Shapes and indexing.
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda g, e, *parts: g.node("Concat", *parts, axis=e.params["dimension"]),
    "gather": _gathered,
    "iota": _counting,
    "pad": _padded,
    "reshape": _reshaped,
    "scatter-add": _added_at,
    "slice": _sliced,
    "split": _split,
    "squeeze": _reshaped,
    "stack": _stacked,
    "transpose": lambda g, e, x: g.transpose(x, e.params["permutation"]),
    "unstack": _unstacked,
    # Linear algebra and layers.
    "conv_general_dilated": _convolved,
    "dot_general": _product,
    "reduce_window_max": _pooled,
}
