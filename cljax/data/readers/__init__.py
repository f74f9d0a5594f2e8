"""Readers of the files and objects that users bring."""
