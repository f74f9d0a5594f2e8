"""The program behind `cljax.reproduce`: its targets, their stored entries, and their tables."""
