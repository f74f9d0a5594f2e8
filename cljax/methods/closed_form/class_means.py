"""Learners that compare an input with each class's mean: by angle, or by Mahalanobis distance."""

from cljax.checks import FixedWeight, Weight, checked
from cljax.methods.closed_form.analytic import closed_form_learner
from cljax.methods.closed_form.heads import Rule
from cljax.types import Array, Learner


@checked
def ncm(classes: int, *, bias: FixedWeight = 1.0, standardize: Array | None = None) -> Learner:
    """The nearest class mean (Mensink et al., 2013), by angle as in SimpleCIL (Zhou et al., 2024).

    With mu_c the mean input of class c::

        score_c(x) = cos([x, bias], [mu_c, bias])

    The constant is our addition. It lets length count, which matters in a table of few columns.

    Args:
        classes: The number of classes.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.
        standardize: Booleans [D] for the inputs to standardise, by all the rows learnt so far.

    Examples:
        >>> import cljax, jax, jax.numpy as jnp
        >>> learner, key = ncm(2), jax.random.key(0)
        >>> x = jnp.array([[1.0], [3.0]])
        >>> batch = cljax.Batch(x=x, y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, x + 0.2).probabilities().argmax(1).tolist()
        [0, 1]
    """
    return closed_form_learner(classes, Rule(kind="cosine", marks=standardize), "affine", bias=bias)


@checked
def slda(
    classes: int, *, ridge: Weight = 0.0, balance: bool = True, standardize: Array | None = None
) -> Learner:
    """Streaming linear discriminant analysis (Hayes and Kanan, 2020).

    For N inputs of total variance v, with within-class scatter S and class means mu_c::

        P = N (S + ridge v I)^-1
        score_c(x) = x' P mu_c - mu_c' P mu_c / 2

    The paper updates S with the running means, so its answer depends on the order, and shrinks by a
    fixed 1e-4. Here S is exact, and the ridge is chosen by generalised cross-validation.

    Args:
        classes: The number of classes.
        ridge: The ridge, in units of the features' total variance. 0 chooses it by
            cross-validation.
        balance: Whether rare classes count as much as common ones. Without it, probabilities
            follow the classes' frequencies in training.
        standardize: Booleans [D] for the inputs to standardise, by all the rows learnt so far.

    Examples:
        >>> import cljax, jax, jax.numpy as jnp
        >>> learner, key = slda(2), jax.random.key(0)
        >>> batch = cljax.Batch(x=jnp.eye(2), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, batch.x).probabilities().argmax(1).tolist()
        [0, 1]
    """
    rule = Rule(kind="discriminant", ridge=ridge, balance=balance, marks=standardize)
    return closed_form_learner(classes, rule, "identity")


@checked
def fecam(
    classes: int,
    *,
    ridge: Weight = 0.0,
    off_diagonal: Weight = 0.0,
    pooling: Weight = 30.0,
    bias: FixedWeight = 1.0,
) -> Learner:
    """FeCAM: a Mahalanobis distance with a covariance for each class (Goswami et al., 2023).

    Let z be [x, bias] at unit length, and mu_c and Sigma_c its mean and covariance in class c. With
    a and b the means of Sigma_c on and off its diagonal::

        R_c = the correlation matrix of Sigma_c + ridge a I + off_diagonal b (1 - I)
        score_c(x) = -(z - mu_c)' R_c^-1 (z - mu_c)

    We leave out Tukey's transformation, which needs positive features. We also blend each Sigma_c
    with the pooled covariance, without which a class of a few examples is rarely predicted.
    `ridge=1, pooling=0, bias=0` is the paper's setting for a ViT.

    Args:
        classes: The number of classes.
        ridge: What is added to a covariance's diagonal, in units of that diagonal's mean. 0 makes
            it the number of features over the examples that a covariance rests on.
        off_diagonal: What is added to a covariance's other entries, in units of their mean.
        pooling: How many examples' worth of the pooled covariance each class's covariance gets.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.

    Examples:
        >>> import cljax, jax, jax.numpy as jnp
        >>> learner, key = fecam(2), jax.random.key(0)
        >>> batch = cljax.Batch(x=jnp.eye(2), y=jnp.arange(2), mask=jnp.ones(2, bool))
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> learner.predict(key, state, batch.x).probabilities().argmax(1).tolist()
        [0, 1]
    """
    rule = Rule(kind="quadratic", ridge=ridge, off_diagonal=off_diagonal, pooling=pooling)
    return closed_form_learner(classes, rule, "sphere", bias=bias)
