"""The run folder: its lock, checkpoints and logs."""
