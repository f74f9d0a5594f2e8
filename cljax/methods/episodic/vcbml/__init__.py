"""VC-BML: the `algorithm`, its `variational` inner loop, and the watch for `changes` of data.

`printed` is the paper's own form, built from the same parts.
"""
