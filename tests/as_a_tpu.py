"""`cljax.train`, where a product at the default precision rounds its factors to bfloat16."""

import sys

import jax
import jax.numpy as jnp

_bind = jax.lax.dot_general_p.bind


def rounding(*factors, precision, **options):
    if precision is None:
        factors = [
            jax.lax.reduce_precision(x, 8, 7) if x.dtype == jnp.float32 else x for x in factors
        ]
    return _bind(*factors, precision=precision, **options)


if __name__ == "__main__":
    from cljax import train, trees

    jax.lax.dot_general_p.bind = rounding
    x, identity = jnp.full((2, 2), 1 + 2**-10), jnp.eye(2)
    assert (x @ identity == 1).all() and (trees.exact_product(x, identity) == x).all()
    sys.exit(train.main(sys.argv[1:]))
