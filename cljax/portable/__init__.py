"""Writes a pure JAX function as an ONNX graph, which runs with no JAX."""
