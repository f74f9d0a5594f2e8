"""An ONNX graph under construction, in which some sizes are known only when it runs."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper, numpy_helper

from cljax.checks import InputError

Value: TypeAlias = Any
"""The name of a tensor in the graph, or an array that is known already."""
Shape: TypeAlias = Sequence[Any]
"""Whole numbers, and JAX's symbolic sizes such as `batch*tokens`."""

_OPSET, _IR_VERSION = 18, 8
_MOST_BYTES = 2**31 - 2**24
"""Of arrays. The whole file may have 2 GiB."""


def no_onnx_form(what: str) -> InputError:
    return InputError(f"this model uses {what}, which cljax cannot write as ONNX: use --format jax")


def is_known(value: Value) -> bool:
    return not isinstance(value, str)


def is_fixed(shape: Shape) -> bool:
    return all(isinstance(size, int | np.integer) for size in shape)


def held_as(dtype: Any) -> np.dtype:
    """ONNX Runtime hardly computes in bfloat16, so such values are held in float32."""
    return np.dtype(np.float32 if dtype == jnp.bfloat16 else dtype)


def integers(values: Any) -> np.ndarray:
    """Axes, sizes or indices, as ONNX takes them."""
    return np.array(values, np.int64)


class Graph:
    """Nodes in the order in which they run, and the arrays that they use."""

    def __init__(self) -> None:
        self.has_bfloat16 = False
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._arrays: dict[int, tuple[str, Any]] = {}
        self._sizes: dict[str, Value] = {}

    def input(self, name: str, shape: Shape, dtype: Any) -> str:
        """Declares an input. Its symbolic sizes may then be used in any shape."""
        self._inputs.append(_described(name, shape, dtype))
        for axis, size in enumerate(shape):
            if not is_fixed([size]) and str(size) not in self._sizes:
                self._sizes[str(size)] = self.node("Shape", name, start=axis, end=axis + 1)
        return name

    def output(self, name: str, value: Value, shape: Shape, dtype: Any) -> None:
        self._nodes.append(helper.make_node("Identity", [self._name_of(value)], [name], name))
        self._outputs.append(_described(name, shape, dtype))

    def node(self, operator: str, *inputs: Value, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output."""
        output = f"{operator}_{len(self._nodes)}"
        names = [self._name_of(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, names, [output], name=output, **attributes))
        return output

    def cast(self, x: Value, dtype: Any) -> str:
        self.has_bfloat16 |= dtype == jnp.bfloat16
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(held_as(dtype)))

    def shape(self, shape: Shape) -> Value:
        """Some sizes as a vector."""
        if is_fixed(shape):
            return integers(shape)
        key = str(list(shape))
        if key not in self._sizes:
            self._sizes[key] = self.node("Concat", *map(self._size, shape), axis=0)
        return self._sizes[key]

    def reshape(self, x: Value, old: Shape, new: Shape) -> Value:
        if tuple(old) == tuple(new):
            return x
        free = [size for size in new if not is_fixed([size])]
        if len(free) == 1:  # That one follows from the others.
            new = [size if is_fixed([size]) else -1 for size in new]
        if is_known(x):
            return np.reshape(x, new)
        return self.node("Reshape", x, self.shape(new))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        return np.transpose(x, order) if is_known(x) else self.node("Transpose", x, perm=order)

    def serialised(self) -> bytes:
        arrays = {name: np.asarray(x, held_as(x.dtype)) for name, x in self._arrays.values()}
        if sum(array.nbytes for array in arrays.values()) > _MOST_BYTES:
            raise InputError("the model is too large for an ONNX file, at 2 GiB: use --format jax")
        model = helper.make_model(
            helper.make_graph(self._nodes, "model", self._inputs, self._outputs),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="cljax",
        )
        for name, array in arrays.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        return model.SerializeToString()

    def _name_of(self, value: Value) -> str:
        if not is_known(value):
            return value
        return self._arrays.setdefault(id(value), (f"array_{len(self._arrays)}", value))[0]

    def _size(self, size: Any) -> Value:
        """A product of numbers and the inputs' sizes, such as `12*batch`, as a vector of one."""
        factors = []
        for factor in str(size).split("*"):
            if not (factor.isdigit() or factor in self._sizes):
                raise no_onnx_form(f"an axis of size {size}")
            factors.append(integers([int(factor)]) if factor.isdigit() else self._sizes[factor])
        return functools.reduce(functools.partial(self.node, "Mul"), factors)


def _described(name: str, shape: Shape, dtype: Any) -> onnx.ValueInfoProto:
    sizes = [int(size) if is_fixed([size]) else str(size) for size in shape]
    element = helper.np_dtype_to_tensor_dtype(held_as(dtype))
    return helper.make_tensor_value_info(name, element, sizes)
