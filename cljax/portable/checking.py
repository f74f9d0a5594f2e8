"""Makes an ONNX file's contents, and returns them only if ONNX Runtime then agrees with JAX."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
import onnxruntime

from cljax.checks import RunFailed
from cljax.portable.lowering import to_graph
from cljax.types import Info

_TOLERANCE, _BFLOAT16_TOLERANCE = 0.002, 0.05
"""The greatest difference allowed. Above 1, it is relative to the value."""
_REMEDY = "nothing was written: use --format jax"


def checked_onnx(
    function: Callable[..., Info],
    inputs: dict[str, jax.ShapeDtypeStruct],
    outputs: Sequence[str],
    batch: dict[str, np.ndarray],
    first: dict[str, np.ndarray],
) -> bytes:
    """The serialised model of `to_graph`.

    Args:
        batch: Inputs on which to compare it with `function`.
        first: The first example of those, in other shapes, which must get the same answer.
    """
    graph = to_graph(function, inputs, outputs)
    content = graph.serialised()
    with jax.default_matmul_precision("highest"):
        expected = function(*batch.values())
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        answers = [session.run(list(expected), feed) for feed in (batch, first)]
    except Exception as error:  # Its errors have no narrower base.
        raise RunFailed(f"ONNX Runtime cannot run the model ({error}), so {_REMEDY}") from error
    tolerance = _BFLOAT16_TOLERANCE if graph.has_bfloat16 else _TOLERANCE
    for answer, rows in zip(answers, (slice(None), slice(1)), strict=True):
        for name, found in zip(expected, answer, strict=True):
            right = np.asarray(expected[name])[rows]
            allowed = tolerance * np.maximum(abs(right), 1)
            if found.shape != right.shape or not np.all(abs(found - right) <= allowed):
                raise RunFailed(f"ONNX Runtime and JAX give different {name}, so {_REMEDY}")
    return content
