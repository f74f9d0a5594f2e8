"""The routed mixture: the `learner`, the `input_model` that routes, and its `prototypes`."""
