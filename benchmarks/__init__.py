"""Speed and memory benchmarks. Run each from the repository root, with nothing else running."""
