"""What changes with each update: a schedule, a model with its optimiser, and a target network."""

import math
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Integer

from ..backend._kernels import global_norm, row_major
from ..support._arguments import as_coefficient, as_int32_leaf
from ..support._eager import full
from ..support._functions import by_value
from ..support._tracing import unused_inputs
from ..support._tree import copy, default_float, replace, select
from ..support._types import Coefficient, Gradients, Leaf, Network, Node, Number, Scalar, Tree
from ._weights import (
    Frozen,
    Remainders,
    RunningStatistics,
    check_not_cast_later,
    has_narrow_floats,
    in_training,
    map_statistics,
    narrow,
    project,
    split_weights,
    widen,
    zero_remainders,
)

_CHANGED_STRUCTURE = (
    "If you have frozen, added or removed a part of a network, its optimiser's state no longer "
    "fits. Build a new agent from the changed networks, and put that in the run."
)
_LEAST_MOMENT = 1e-30
Model = TypeVar("Model")

Optimizer: TypeAlias = Callable[[Scalar], optax.GradientTransformation] | tuple
"""A function of the learning rate. A finished transformation, a tuple, is refused by name."""

Schedule: TypeAlias = Number | Callable[[Array], ArrayLike]
"""A number, or a function of the number of updates made so far."""


@final
class LinearSchedule(eqx.Module):
    """Interpolates linearly from `start` to `end` over `updates` updates, then stays at `end`.

    All three are array leaves, so members may differ in them.

    Example:
        ```python
        epsilon = rl.LinearSchedule(1.0, 0.1, updates=1_000)
        halfway = epsilon(500)  # 0.55
        ```
    """

    start: Coefficient
    end: Coefficient
    updates: Integer[Array, "*members"]

    def __init__(self, start: Number, end: Number, updates: Number):
        self.start = as_coefficient(start, "start", low=-math.inf)
        self.end = as_coefficient(end, "end", low=-math.inf)
        self.updates = as_int32_leaf(updates, "updates", minimum=0)

    def __call__(self, count: ArrayLike) -> Array:
        """The value after `count` updates."""
        done, total = (jnp.asarray(x, self.start.dtype) for x in (count, self.updates))
        interpolated = self.start + (self.end - self.start) * done / jnp.maximum(total, 1)
        return jnp.where(done >= total, self.end, interpolated)


def as_schedule(value: object, name: str, low: float = 0.0, high: float = math.inf) -> Schedule:
    """`as_coefficient` for an argument that may also be a function of the count of updates."""
    if isinstance(value, LinearSchedule):
        as_coefficient(value.start, f"{name}.start", low, high)
        as_coefficient(value.end, f"{name}.end", low, high)
    if callable(value):
        return copy(by_value(value))
    return as_coefficient(value, name, low, high)


def value_at(schedule: Schedule, count: Integer[Array, ""]) -> Scalar:
    """The value of a schedule, or of a plain number, after `count` updates."""
    return jnp.asarray(schedule(count) if callable(schedule) else schedule, default_float())


@final
class Learner(eqx.Module, Generic[Model]):
    """A model with the state of its optimiser.

    Every floating-point array of the model learns, unless it is `Frozen`. The statistics of a
    `BatchNorm` follow the batches that the loss maps over with `jax.vmap(f, axis_name="batch")`.

    Args:
        model: Any PyTree.
        learning_rate: A number, or a schedule that counts calls of `step`.
        optimizer: A function from the learning rate to an optax transformation, such as
            `optax.adam`. Members of a population must share this one function, so define it once.
            Its `update` is given gradients, state and parameters, and no `value`.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.

    Attributes:
        updates: The number of steps taken. It stops at `2**31 - 1`, and schedules with it.

    Example:
        ```python
        learner = rl.Learner(jnp.ones(3), learning_rate=0.1, optimizer=optax.sgd)
        learner, _ = learner.step(lambda weights: ((weights**2).sum(), None))
        ```
    """

    model: Model
    learning_rate: Schedule
    max_grad_norm: Coefficient | None
    updates: Integer[Array, "*members"]
    _state: Tree
    _remainders: Remainders
    optimizer: Callable[[Scalar], optax.GradientTransformation] = eqx.field(static=True)

    def __init__(
        self,
        model: Model,
        *,
        learning_rate: Schedule = 1e-3,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
    ):
        if isinstance(optimizer, tuple):
            raise TypeError(
                "`optimizer` must be a function of the learning rate, not a finished optax "
                "transformation: write `optimizer=optax.adam, learning_rate=1e-3`, or "
                "`optimizer=lambda rate: optax.adamw(rate, weight_decay=0.01)`."
            )
        self.model = map_statistics(RunningStatistics.widened, copy(model))
        self.learning_rate = as_schedule(learning_rate, "learning_rate")
        if max_grad_norm is None:
            self.max_grad_norm = None
        else:
            self.max_grad_norm = as_coefficient(max_grad_norm, "max_grad_norm")
        self.updates = jnp.zeros((), jnp.int32)
        self.optimizer = by_value(optimizer)
        params = split_weights(self.model)[0]
        rate = self._rate()
        is_adam = optimizer is optax.adam  # Its state starts as zeros, and it needs no checks.
        if is_adam:
            shapes = jax.eval_shape(lambda: optimizer(rate).init(params))
            self._state = jax.tree.map(lambda x: full(x.shape, 0, x.dtype), shapes)
        else:
            self._state = copy(optimizer(rate).init(_finite(params)))
        is_narrow = has_narrow_floats(params)
        if is_narrow:
            self._remainders = zero_remainders((params, self._state))
        else:
            self._remainders = None
        if not is_adam:
            self._check_optimizer(rate)

    def _rate(self) -> Scalar:
        return value_at(self.learning_rate, self.updates)

    def _check_optimizer(self, rate: Scalar) -> None:
        grads = eqx.filter(self.model, eqx.is_inexact_array)
        try:
            unused = unused_inputs(lambda x: self.apply_at(grads, x["rate"], None), {"rate": rate})
        except TypeError as error:
            if "required keyword-only argument" not in str(error):
                raise
            raise TypeError(
                f"`optimizer` needs more than gradients and parameters: its {error}. Line searches "
                "and rules that read the loss are not supported: choose another, such as "
                "`optax.adam` with a schedule."
            ) from error
        if unused and callable(self.learning_rate):
            raise ValueError(
                "`optimizer` reads its rate only at the start, if at all, so a schedule would have "
                "no effect. Give `learning_rate` a number, or choose another optimiser."
            )

    def step(self, loss: Callable[..., Tree], *args: Tree) -> tuple["Learner", Tree]:
        """One gradient step on `loss(model, *args) -> (scalar, aux)`. Also returns `aux`."""
        grads, aux = self.gradients(loss, *args)
        return self.apply(grads), aux

    def gradients(self, loss: Callable[..., Tree], *args: Tree) -> tuple[Gradients, Tree]:
        """The first half of `step`: the gradients of `loss(model, *args)`, and its `aux`."""
        return eqx.filter_grad(lambda x: loss(in_training(x), *args), has_aux=True)(self.model)

    def follower(self, model: Network, optimizer: Optimizer | None = None) -> "Learner":
        """A learner for a second model. It keeps no rate, so it is stepped with `apply_at`.

        An agent with several learners thus has one `learning_rate` to tune.
        """
        optimizer = optimizer or self.optimizer
        learner = Learner(model, learning_rate=self.learning_rate, optimizer=optimizer)
        return replace(learner, learning_rate=None)

    def apply(self, grads: Gradients) -> "Learner":
        """One step along gradients that you have computed with `eqx.filter_grad`."""
        return self.apply_at(grads, self._rate(), self.max_grad_norm)

    def apply_at(self, grads: Gradients, rate: Scalar, max_norm: Scalar | None) -> "Learner":
        """`apply`, with this learning rate and this limit on the norm in place of its own."""
        stored, static = split_weights(map_statistics(RunningStatistics.updated, self.model, grads))
        grads = row_major(split_weights(grads)[0])
        check_not_cast_later(stored, self._remainders)
        params, old_state = widen((stored, self._state), self._remainders)
        # Optax objects compare by identity and close over the rate, so one is never kept.
        transformation = self.optimizer(rate)
        finite = _finite(params)
        state = _with_current_rate(old_state, lambda: transformation.init(finite))
        with jax.numpy_dtype_promotion("standard"):
            if self._remainders is not None:
                grads = jax.tree.map(lambda g, p: g.astype(p.dtype), grads, params)
            if max_norm is not None:
                norm = global_norm(grads)
                scale = jnp.where(norm > max_norm, max_norm / jnp.where(norm > 0, norm, 1), 1)
                grads = jax.tree.map(lambda g: g * scale.astype(g.dtype), grads)
            try:
                changes, state = transformation.update(grads, _off_zero(state), finite)
            except ValueError as error:
                error.add_note(_CHANGED_STRUCTURE)
                raise
            params = project(optax.apply_updates(params, changes))
        state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, old_state)
        old = stored, self._state
        (params, state), remainders = narrow((params, state), old, self._remainders)
        model = eqx.combine(params, static)
        updates = optax.safe_increment(self.updates)
        return replace(self, model=model, _state=state, _remainders=remainders, updates=updates)


def _finite(params: Any) -> Tree:
    """Replaces constant infinities, as in an attention mask, since weight decay makes them NaN."""
    return jax.tree.map(lambda x: jnp.where(jnp.isinf(x), 0, x), params)


def _off_zero(state: Tree) -> Tree:
    """Lifts the second moments of Adam and its relatives off 0, by far less than their `eps`.

    Their root has an infinite slope there, so that one dead unit would make any gradient through
    the step NaN.
    """

    def has_moments(node: object) -> bool:
        return "nu" in getattr(node, "_fields", ())

    def lift(node: Node) -> Node:
        if not has_moments(node):
            return node
        return node._replace(nu=jax.tree.map(lambda x: x + _LEAST_MOMENT, node.nu))

    return jax.tree.map(lift, state, is_leaf=has_moments)


def _with_current_rate(state: Tree, fresh: Callable[[], Tree]) -> Tree:
    """`optax.inject_hyperparams` reads the rate from its state, so that has to be renewed."""

    def is_injected(node: object) -> bool:
        return "hyperparams" in getattr(node, "_fields", ())

    def renew(old: Node, new: Node) -> Node:
        if is_injected(old):
            return old._replace(hyperparams=new.hyperparams)
        return old

    if not any(map(is_injected, jax.tree.leaves(state, is_leaf=is_injected))):
        return state
    return jax.tree.map(renew, state, fresh(), is_leaf=is_injected)


@final
class Target(eqx.Module, Generic[Model]):
    """A copy of a model that follows it: `target = (1 - tau) * target + tau * online`.

    That move is made on every `period`-th call of `track`. So `tau=0.005` alone is Polyak
    averaging, and `period=500` alone is a periodic copy.
    """

    model: Model
    tau: Coefficient
    period: Integer[Array, "*members"]
    _since_move: Integer[Array, "*members"]
    _remainders: Remainders

    def __init__(self, model: Model, *, tau: Number = 1.0, period: Number = 1):
        self.model = copy(model)
        self.tau = as_coefficient(tau, "tau", high=1.0)
        self.period = as_int32_leaf(period, "period")
        self._since_move = jnp.zeros((), jnp.int32)
        self._remainders = zero_remainders(self.model)

    def track(self, online: Model) -> "Target":
        """Counts one call, and moves towards `online` if that is due."""
        due = self._since_move + 1 >= self.period
        old = self.model, self._remainders
        model, remainders = select(due, polyak(*old, online, self.tau), old)
        since_move = jnp.where(due, 0, self._since_move + 1)
        return replace(self, model=model, _remainders=remainders, _since_move=since_move)


def polyak(old: Model, remainders: Remainders, new: Model, tau: Array) -> tuple[Model, Remainders]:
    """`(1 - tau) * old + tau * new` for the floating-point arrays that are not `Frozen`."""

    def mix(old: Leaf, new: Leaf) -> Leaf:
        if not eqx.is_inexact_array(old):
            return old
        share = jnp.asarray(tau, old.dtype)
        new = new.astype(old.dtype)
        # A constant infinity, as in an attention mask, would be multiplied by 0.
        return jnp.where(jnp.isinf(old), new, (1 - share) * old + share * new)

    check_not_cast_later(old, remainders)
    mixed = jax.tree.map(mix, widen(old, remainders), new, is_leaf=lambda x: isinstance(x, Frozen))
    return narrow(mixed, old, remainders)
