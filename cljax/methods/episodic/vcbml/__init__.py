"""VC-BML: the `algorithm`, its `variational` inner loop, and the `trial` that opens components."""
