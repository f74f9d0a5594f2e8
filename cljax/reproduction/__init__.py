"""The program behind `cljax.reproduce`. Nothing here is public API."""
