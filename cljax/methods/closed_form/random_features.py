"""Linear learners on a wide, fixed, random layer."""

from cljax.checks import Count, FixedPositive, FixedWeight, Weight, checked
from cljax.methods.closed_form.analytic import closed_form_learner
from cljax.methods.closed_form.heads import Rule
from cljax.types import Learner


@checked
def ranpac(
    classes: int,
    *,
    random_features: Count = 3000,
    ridge: Weight = 0.0,
    balance: bool = True,
    bias: FixedWeight = 0.5,
) -> Learner:
    """RanPAC: ridge regression on random features (McDonnell et al., 2023).

    Let z be [x, bias] at unit length, W standard normal, and y a one-hot label. With h and y
    centred, and v the total variance of h::

        h = relu(z W)
        scores(x) = h' (sum h h' + ridge v I)^-1 sum h y' + mean y

    With `balance`, these scores are blended with the product of h and each class's mean, both
    whitened, and the means at one length. That is our addition, and it matters with few examples.
    It fades once a class has 200.

    The paper has 10,000 features and no intercept, and at each stage's end tries every power of ten
    on a fifth of that stage. Here generalised cross-validation chooses the ridge from the sums, so
    no boundary is needed and nothing is held out. `ranpac_adapted` is the paper's full form.

    If `Batch.y` is a matrix of indicators [N, C], each label gets a regression and a threshold of
    its own, and is present where its output is above 0. The threshold is half the square root of
    the mean score that new examples with the label would get.

    Args:
        classes: The number of classes.
        random_features: The width of the random layer. Memory grows with its square, and a solve
            with its cube.
        ridge: The ridge, in units of the features' total variance. 0 chooses it by
            cross-validation.
        balance: Whether to make up for classes that have few examples. Without it, this is plain
            ridge regression, and probabilities follow the classes' frequencies in training.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.

    Examples:
        >>> import cljax, jax, jax.numpy as jnp
        >>> learner, key = ranpac(2, random_features=50), jax.random.key(0)
        >>> x = jnp.array([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        >>> batch = cljax.Batch(x=x, y=jnp.array([0, 0, 1, 1]), mask=jnp.ones(4, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, x).probabilities().argmax(1).tolist()
        [0, 0, 1, 1]
    """
    rule = Rule(kind="regression", ridge=ridge, balance=balance)
    return closed_form_learner(classes, rule, "relu", width=random_features, bias=bias)


@checked
def acil(
    classes: int,
    *,
    random_features: Count = 3000,
    ridge: Weight = 0.1,
    balance: bool = True,
    bias: FixedWeight = 0.5,
) -> Learner:
    """ACIL: analytic class-incremental learning (Zhuang et al., 2022).

    This is `ranpac` at a fixed ridge::

        h = relu(z W)
        scores(x) = h' (sum h h' + ridge v I)^-1 sum h y' + mean y

    The paper only ever updates the inverse. Here a full solve from the sums now and then keeps
    errors from building up. Its first stage of training by gradient is left out.

    Args:
        classes: The number of classes.
        random_features: The width of the random layer. Memory grows with its square, and a solve
            with its cube.
        ridge: The ridge, in units of the features' total variance. 0 chooses it by
            cross-validation.
        balance: Whether to make up for classes that have few examples. Without it, this is plain
            ridge regression, and probabilities follow the classes' frequencies in training.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.

    Examples:
        >>> import cljax, jax, jax.numpy as jnp
        >>> learner, key = acil(2, random_features=50), jax.random.key(0)
        >>> x = jnp.array([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        >>> batch = cljax.Batch(x=x, y=jnp.array([0, 0, 1, 1]), mask=jnp.ones(4, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, x).probabilities().argmax(1).tolist()
        [0, 0, 1, 1]
    """
    return ranpac(classes, random_features=random_features, ridge=ridge, balance=balance, bias=bias)


@checked
def klda(
    classes: int,
    *,
    random_features: Count = 3000,
    ridge: Weight = 0.0,
    frequency: FixedPositive = 1.0,
    balance: bool = True,
    bias: FixedWeight = 0.5,
) -> Learner:
    """Kernel linear discriminant analysis (Momeni, Mazumder and Liu, 2025).

    This is `slda` on random Fourier features of z, which is [x, bias] at unit length. With W
    standard normal, and b spread evenly over (0, 2 pi)::

        h = cos(frequency z W + b)

    So h'h2 is proportional to exp(-frequency^2 |z - z2|^2 / 2). The paper tunes the frequency for
    each encoder, where unit length lets one value serve. Its ensemble of five is left out.

    Args:
        classes: The number of classes.
        random_features: The width of the random layer. Memory grows with its square, and a solve
            with its cube.
        ridge: The ridge, in units of the features' total variance. 0 chooses it by
            cross-validation.
        frequency: One over the Gaussian kernel's width, for inputs at unit length.
        balance: Whether rare classes count as much as common ones. Without it, probabilities
            follow the classes' frequencies in training.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.

    Examples:
        >>> import cljax, jax, jax.numpy as jnp
        >>> learner, key = klda(2, random_features=50), jax.random.key(0)
        >>> x = jnp.array([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
        >>> batch = cljax.Batch(x=x, y=jnp.array([0, 0, 1, 1]), mask=jnp.ones(4, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, x).probabilities().argmax(1).tolist()
        [0, 0, 1, 1]
    """
    rule = Rule(kind="discriminant", ridge=ridge, balance=balance)
    return closed_form_learner(
        classes, rule, "cosine", width=random_features, bias=bias, frequency=frequency
    )
