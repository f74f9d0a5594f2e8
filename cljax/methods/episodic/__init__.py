"""Methods that learn from a stream of few-shot episodes."""
