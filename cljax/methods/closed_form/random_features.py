"""Linear learners on a wide, fixed, random layer."""

from functools import partial

import jax.numpy as jnp

from cljax.checks import Count, Natural, Positive, Weight, checked
from cljax.methods.closed_form.analytic import closed_form_learner
from cljax.methods.closed_form.heads import LinearRule
from cljax.types import Learner, Scalar

FIRST_RIDGE = 0.1
"""Where a search for the ridge of random features starts."""


@checked
def ranpac(
    classes: int,
    *,
    random_features: Count = 5000,
    ridge: Weight = 0.0,
    balance: bool = True,
    bias: Weight = 0.5,
    queue_size: Natural = 512,
) -> Learner:
    """RanPAC: ridge regression on random features (McDonnell et al., 2023).

    Let z be [x, bias] at unit length, W standard normal, and y a one-hot label. With h and y
    centred, and v the total variance of h::

        h = relu(z W)
        scores(x) = h' (sum h h' + ridge v I)^-1 sum h y' + mean y

    The paper has 10,000 features and no intercept, and at each stage's end tries every power of ten
    on a fifth of that stage. Here a fifth of the whole stream is held out, so no boundary is
    needed, and the search walks downhill in cross-entropy. The final weights use every example.
    `ranpac_adapted` is the paper's full form.

    Args:
        classes: The number of classes.
        random_features: The width of the random layer. Memory grows with its square, and a solve
            with its cube.
        ridge: The ridge, in units of the features' total variance. 0 chooses it on held-out
            training examples.
        balance: Whether rare classes count as much as common ones. Without it, probabilities
            follow the classes' frequencies in training.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.
        queue_size: The inputs that may wait to be added together, which makes small batches fast.
            A solve or a stage's end erases them. With 0, the state never holds an input.

    Examples:
        >>> import cljax, jax
        >>> learner, key = ranpac(2, random_features=50), jax.random.key(0)
        >>> x = jnp.array([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        >>> batch = cljax.Batch(x=x, y=jnp.array([0, 0, 1, 1]), mask=jnp.ones(4, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, x).probabilities().argmax(1).tolist()
        [0, 0, 1, 1]
    """
    rule = partial(_rule, ridge, balance, regresses=True)
    return closed_form_learner(
        classes,
        rule,
        "relu",
        start=FIRST_RIDGE,
        width=random_features,
        bias=bias,
        queue_size=queue_size,
    )


@checked
def acil(
    classes: int,
    *,
    random_features: Count = 5000,
    ridge: Weight = 0.1,
    balance: bool = True,
    bias: Weight = 0.5,
    queue_size: Natural = 512,
) -> Learner:
    """ACIL: analytic class-incremental learning (Zhuang et al., 2022).

    This is `ranpac` at a fixed ridge::

        h = relu(z W)
        scores(x) = h' (sum h h' + ridge v I)^-1 sum h y' + mean y

    The paper updates the inverse recursively. Adding up the Gram matrix and solving once gives the
    same weights, with no error that builds up. Its first stage of training by gradient is left out.

    Args:
        classes: The number of classes.
        random_features: The width of the random layer. Memory grows with its square, and a solve
            with its cube.
        ridge: The ridge, in units of the features' total variance. 0 chooses it on held-out
            training examples.
        balance: Whether rare classes count as much as common ones. Without it, probabilities
            follow the classes' frequencies in training.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.
        queue_size: The inputs that may wait to be added together, which makes small batches fast.
            A solve or a stage's end erases them. With 0, the state never holds an input.

    Examples:
        >>> import cljax, jax
        >>> learner, key = acil(2, random_features=50), jax.random.key(0)
        >>> x = jnp.array([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        >>> batch = cljax.Batch(x=x, y=jnp.array([0, 0, 1, 1]), mask=jnp.ones(4, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, x).probabilities().argmax(1).tolist()
        [0, 0, 1, 1]
    """
    return ranpac(
        classes,
        random_features=random_features,
        ridge=ridge,
        balance=balance,
        bias=bias,
        queue_size=queue_size,
    )


@checked
def klda(
    classes: int,
    *,
    random_features: Count = 5000,
    ridge: Weight = 0.0,
    frequency: Positive = 1.0,
    balance: bool = True,
    bias: Weight = 0.5,
    queue_size: Natural = 512,
) -> Learner:
    """Kernel linear discriminant analysis (Momeni, Mazumder and Liu, 2025).

    This is `slda` on random Fourier features of z, which is [x, bias] at unit length. With W
    standard normal, and b uniform on (0, 2 pi)::

        h = cos(frequency z W + b)

    So h'h2 is proportional to exp(-frequency^2 |z - z2|^2 / 2). The paper tunes the frequency for
    each encoder, where unit length lets one value serve. Its ensemble of five is left out.

    Args:
        classes: The number of classes.
        random_features: The width of the random layer. Memory grows with its square, and a solve
            with its cube.
        ridge: The ridge, in units of the features' total variance. 0 chooses it on held-out
            training examples.
        frequency: One over the Gaussian kernel's width, for inputs at unit length.
        balance: Whether rare classes count as much as common ones. Without it, probabilities
            follow the classes' frequencies in training.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.
        queue_size: The inputs that may wait to be added together, which makes small batches fast.
            A solve or a stage's end erases them. With 0, the state never holds an input.

    Examples:
        >>> import cljax, jax
        >>> learner, key = klda(2, random_features=50), jax.random.key(0)
        >>> x = jnp.array([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        >>> batch = cljax.Batch(x=x, y=jnp.array([0, 0, 1, 1]), mask=jnp.ones(4, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, x).probabilities().argmax(1).tolist()
        [0, 0, 1, 1]
    """
    return closed_form_learner(
        classes,
        partial(_rule, ridge, balance, regresses=False),
        "cosine",
        start=FIRST_RIDGE,
        width=random_features,
        bias=bias,
        frequency=frequency,
        queue_size=queue_size,
    )


def _rule(ridge: Scalar, balance: bool, *, regresses: bool) -> LinearRule:
    return LinearRule(
        regresses=regresses, ridge=jnp.array(ridge, jnp.float32), balance=jnp.array(balance)
    )
