"""Turns a traced function into ONNX, one primitive at a time.

Whatever does not depend on the inputs is computed here, by JAX, and stored as an array. So a solve,
a random draw or an adaptation to a support set needs no ONNX form, and few primitives are left.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from cljax.portable.graph import Graph, Value, is_fixed, is_known, no_onnx_form
from cljax.portable.operators import RULES
from cljax.types import Info

_BODIES = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""The primitives that only call a function, and the parameter that holds it."""


def to_graph(
    function: Callable[..., Info], inputs: dict[str, jax.ShapeDtypeStruct], outputs: Sequence[str]
) -> Graph:
    """The graph of a function from arrays to a dictionary of arrays.

    Args:
        inputs: Each argument's name and type. Sizes may come from `jax.export.symbolic_shape`.
        outputs: The order of the results. Those that the function lacks are passed over.

    Raises:
        InputError: If the function applies a primitive with no ONNX form to its inputs.
    """
    graph = Graph()
    names = [graph.input(name, spec.shape, spec.dtype) for name, spec in inputs.items()]
    traced, results = jax.make_jaxpr(function, return_shape=True)(*inputs.values())
    values = jax.tree.unflatten(jax.tree.structure(results), _lowered(graph, traced, names))
    for name in filter(results.__contains__, outputs):
        graph.output(name, values[name], results[name].shape, results[name].dtype)
    return graph


def _lowered(graph: Graph, traced: Any, arguments: Sequence[Value]) -> list[Value]:
    """The results of a jaxpr, which may be a closed one."""
    jaxpr = getattr(traced, "jaxpr", traced)
    given = [*getattr(traced, "consts", ()), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, core.Literal)
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in _needed(jaxpr):
        results = _applied(graph, equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _needed(jaxpr: Any) -> list[Any]:
    """The equations on which the results depend."""
    wanted, kept = {id(atom) for atom in jaxpr.outvars}, []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in wanted for variable in equation.outvars):
            wanted.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def _applied(graph: Graph, equation: Any, operands: list[Value]) -> Sequence[Value]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _BODIES:
        return _lowered(graph, params[_BODIES[primitive.name]], operands)
    if primitive.name == "platform_index":  # The branch that is for any platform.
        return [np.int32(params["platforms"].index(None))]
    if primitive.name == "cond" and is_known(operands[0]):
        return _lowered(graph, params["branches"][int(operands[0])], operands[1:])

    sizes = [size for variable in equation.outvars for size in variable.aval.shape]
    is_a_size = primitive.name == "dim_as_value"
    if all(map(is_known, operands)) and is_fixed(sizes) and not is_a_size:
        results = primitive.bind(*operands, **params)
    elif primitive.name == "scan":
        types = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
        results = _lowered(graph, jax.make_jaxpr(_unrolled(**params))(*types), operands)
    elif primitive.name in RULES:
        results = RULES[primitive.name](graph, equation, *operands)
    else:
        raise no_onnx_form(f"the operation {primitive.name}")
    return results if primitive.multiple_results else [results]


def _unrolled(
    jaxpr: Any, length: int, num_consts: int, num_carry: int, reverse: bool, **_: Any
) -> Callable[..., list[Any]]:
    """A `scan` with these parameters, as a Python loop."""
    body, first_scanned = core.jaxpr_as_fun(jaxpr), num_consts + num_carry

    def loop(*operands: Any) -> list[Any]:
        carry, outputs = operands[num_consts:first_scanned], {}
        for step in reversed(range(length)) if reverse else range(length):
            slices = [scanned[step] for scanned in operands[first_scanned:]]
            results = body(*operands[:num_consts], *carry, *slices)
            carry, outputs[step] = results[:num_carry], results[num_carry:]
        in_order = [outputs[step] for step in range(length)]
        return [*carry, *map(jnp.stack, zip(*in_order, strict=True))]

    return loop
