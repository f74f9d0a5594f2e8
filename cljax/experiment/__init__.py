"""The program behind the entry points. Nothing here is public API."""
