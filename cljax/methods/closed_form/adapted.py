"""RanPAC's full form: adapt a network on the first stage, and then freeze it."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp

from cljax import frozen, parts
from cljax.checks import Count, FixedWeight, InputError, Weight, checked
from cljax.losses import cross_entropy
from cljax.methods.closed_form.analytic import inputs_of, novelty, subtract
from cljax.methods.closed_form.fitting import ClosedForm
from cljax.methods.closed_form.heads import seen_only
from cljax.methods.closed_form.random_features import ranpac
from cljax.methods.closed_form.two_ways import when
from cljax.types import (
    EVALUATE,
    Array,
    Batch,
    Fold,
    Info,
    Key,
    Learner,
    Model,
    Prediction,
    State,
    Tree,
)
from cljax.vectors import as_rows


@checked
def ranpac_adapted(
    model: Model,
    optimizer: parts.Optimizer,
    *,
    random_features: Count = 3000,
    ridge: Weight = 0.0,
    balance: bool = True,
    bias: FixedWeight = 0.5,
) -> Learner:
    """RanPAC with first-session adaptation (McDonnell et al., 2023).

    On the first stage, the model descends the cross-entropy over the classes met so far, and
    predicts with its own last layer. It is then frozen, and with f its features::

        scores(x) = the scores that `ranpac` gives f(x)

    Each stage's examples, the first's included, are added once, by `review` at the stage's end. So
    later steps do nothing, and without stage boundaries the model is never frozen. The paper tries
    three kinds of adapter. Here it is whatever the model trains, such as `encoders.lora`'s weights.

    Args:
        random_features: The width of the random layer. Memory grows with its square, and a solve
            with its cube.
        ridge: The ridge, in units of the features' total variance. 0 chooses it by
            cross-validation.
        balance: Whether to make up for classes that have few examples. Without it, this is plain
            ridge regression, and probabilities follow the classes' frequencies in training.
        bias: A constant appended to each input, so that its length is not lost. 0 appends none.

    Examples:
        >>> import cljax, optax
        >>> model, batch = cljax.networks.mlp(3, depth=1), cljax.testing.toy_batch()
        >>> learner = ranpac_adapted(model, optax.sgd(0.1), random_features=50)
        >>> key = jax.random.key(0)
        >>> state, _ = learner.step(key, learner.init(key, batch), batch)
        >>> total = learner.review.add(key, state, learner.review.start(key, state), batch)
        >>> state, _ = learner.review.finish(key, state, total)
        >>> float(learner.step(key, state, batch)[1]["loss"])
        0.0
    """
    parts.body_of(model, "ranpac-adapted")

    def head(classes: int) -> Learner:
        return ranpac(
            classes, random_features=random_features, ridge=ridge, balance=balance, bias=bias
        )

    def head_of(state: State) -> Learner:
        return head(state.extras.classes)

    def init(key: Key, batch: Batch) -> State:
        if batch.y.ndim > 1:
            raise InputError("ranpac_adapted takes one class an example: for several, use ranpac")
        model_key, head_key = jax.random.split(key)
        state = parts.initial_state(model, optimizer, model_key, batch)
        features = jax.eval_shape(lambda x: inputs_of(state, x, model), batch.x)
        learner = head(parts.zero_outputs(model, state, batch.x).shape[1])
        extras = learner.init(head_key, replace(batch, x=jnp.zeros_like(features))).extras
        return replace(state, extras=replace(extras, adapting=jnp.array(True)))

    def step(key: Key, state: State, batch: Batch) -> tuple[State, Info]:
        extras = state.extras
        met = extras.adapting & parts.classes_in(batch, extras.classes)
        solution = replace(extras.solution, seen=extras.solution.seen | met)

        def objective(outputs: Array) -> Array:
            return parts.mean_loss(cross_entropy, seen_only(solution.seen, outputs), batch)

        def trainable(state: State, loss: Array) -> Tree:
            own = state.params, state.opt_state, frozen.stripped(state.model_state)
            return *own, loss.astype(jnp.float32)

        def adapt() -> Tree:
            return trainable(*parts.train_on(key, model, optimizer, state, objective, batch)[:2])

        def rest() -> Tree:
            finite = jnp.isfinite(as_rows(batch.x)).all(where=batch.mask[:, None])
            return trainable(state, jnp.where(finite, 0, jnp.nan))

        params, opt_state, model_state, loss = when(extras.adapting, adapt, rest)
        return State(
            params=params,
            model_state=frozen.restored(model_state, _frozen_weights(state.model_state)),
            opt_state=opt_state,
            extras=replace(extras, solution=solution),
        ), {"loss": loss}

    def gather(key: Key, state: State, total: ClosedForm, batch: Batch) -> ClosedForm:
        features = replace(batch, x=inputs_of(state, batch.x, model))
        return head_of(state).step(key, replace(state, extras=total), features)[0].extras

    def freeze(key: Key, state: State, total: ClosedForm) -> tuple[State, Info]:
        return replace(state, extras=replace(total, adapting=jnp.array(False))), {}

    def solve(key: Key, state: State) -> State:
        return head_of(state).solve(key, state)  # type: ignore[misc]

    def predict(key: Key, state: State, x: Array, *, support: Batch | None = None) -> Prediction:
        def by_last_layer() -> Array:
            mask = jnp.ones(x.shape[0], bool)
            outputs, _ = model.apply(
                key, state.params, state.model_state, x, mode=EVALUATE, mask=mask
            )
            return seen_only(state.extras.solution.seen, outputs.astype(jnp.float32))[None]

        def by_ridge() -> Array:
            features = inputs_of(state, x, model)
            return head_of(state).predict(key, state, features, support=support).outputs

        adapting = state.extras.adapting
        outputs = by_ridge() if adapting is None else when(adapting, by_last_layer, by_ridge)
        return Prediction(outputs=outputs, weights=jnp.ones(1))

    return Learner(
        init=init,
        step=step,
        predict=predict,
        review=Fold(start=lambda key, state: state.extras, add=gather, finish=freeze),
        solve=solve,
        novelty=functools.partial(novelty, model=model),
        subtract=functools.partial(subtract, model=model),
    )


def _frozen_weights(tree: Tree) -> dict[str, Tree]:
    nodes = filter(frozen.is_frozen, jax.tree.leaves(tree, is_leaf=frozen.is_frozen))
    return {node.origin.sha256: node.weights for node in nodes}
