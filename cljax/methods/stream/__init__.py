"""Methods that learn from a stream of batches."""
