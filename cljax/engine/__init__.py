"""Trains any learner on any stream. It knows no method, no flag and no file."""
