"""What our agents have in common: the terms of a loss, a `Learner` with the rate, and a report."""

import abc
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, ArrayLike, Float, Integer

from ..backend._kernels import global_norm
from ..core._calls import extra_key
from ..core._data import Transition, flatten_steps
from ..core._env import Spaces
from ..core._learner import Learner, value_at
from ..core._rollout import example_transition
from ..core._spaces import Space, zeros
from ..core._weights import split_weights
from ..losses._td import Loss, Metrics, ReturnDistribution
from ..networks._recall import as_data, first_memory, has_memory, replay
from ..support._functions import as_function
from ..support._tree import conform, default_float, describe, replace, select
from ..support._types import Flag, Gradients, Key, Networks, Obs, Scalar, Self, Tree, UpdateReport
from ._base import AbstractAgent

AuxLoss: TypeAlias = Callable[[Networks, Transition, Key], ArrayLike]
"""`aux_loss(networks, transitions, key)`: a scalar, for transitions with a leading batch axis."""


class UpdateMetrics(eqx.Module):
    """The base of an update's report.

    Attributes:
        aux_loss: The value of that loss, if there is one.
        grad_norm: The global norm of the gradient, before any clipping.
        metrics: Further scalars by name, from the terms of the loss or from wrappers.
    """

    aux_loss: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)
    grad_norm: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)
    metrics: dict[str, Float[Array, "*members"]] = eqx.field(default_factory=dict, kw_only=True)

    def with_metrics(self, **metrics: ArrayLike) -> Self:
        """This report with further scalars, which go into `history.metrics` by these names."""
        for name, value in metrics.items():
            if name in self.metrics or getattr(self, name, None) is not None:
                raise _name_is_taken(name)
            if jnp.shape(value) != jnp.shape(self.grad_norm if self.grad_norm is not None else 0):
                raise ValueError(f"The metric `{name}` must be one number, got {describe(value)}.")
        added = {name: jnp.asarray(value, default_float()) for name, value in metrics.items()}
        return replace(self, metrics=self.metrics | added)


AnyReport = TypeVar("AnyReport", bound=UpdateMetrics)


class ValueMetrics(UpdateMetrics):
    """The base of the report of an agent that learns values.

    Attributes:
        td_error: The mean absolute difference between a value and its target.
        value_limit: The largest size that a true value can have, given the batch's rewards.
    """

    td_error: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)
    value_limit: Float[Array, "*members"] | None = eqx.field(default=None, kw_only=True)

    def times(self, scale: Scalar) -> Self:
        """The report with all that is in units of reward multiplied by `scale`."""
        in_rewards = {"q_value", "value", "td_error", "value_limit"}
        fields = {name: x for name, x in vars(self).items() if name in in_rewards}
        return replace(self, **jax.tree.map(lambda x: x * scale, fields))


def value_limit(rewards: Array, gamma: Scalar) -> Scalar:
    """The discounted sum of the largest reward for ever. It stays finite at a `gamma` of 1."""
    # On a CPU, XLA unrolls the maximum of `abs` over a rollout into a kernel that compiles slowly.
    largest = jnp.maximum(rewards.max(), -rewards.min())
    return largest / jnp.maximum(1 - gamma, 1e-6)


def explained_variance(errors: Array, targets: Array, active: Array | None) -> Scalar:
    """1 for a perfect prediction, and 0 for a constant. It is 0 if the targets do not vary."""
    variance = targets.var(where=active)
    share = errors.var(where=active) / jnp.where(variance > 0, variance, 1)
    return jnp.where(variance > 0, 1 - share, 0)


def scalars_in(report: UpdateReport) -> dict[str, Array]:
    """The scalars of one learner's report, by name."""
    added = {}
    if isinstance(report, UpdateMetrics):
        added = report.metrics
        report = replace(report, metrics={})
    scalars = {}
    for path, value in jax.tree.leaves_with_path(report):
        if eqx.is_array(value) and value.shape == ():
            scalars[jax.tree_util.keystr(path, simple=True, separator=".")] = value
    # `with_metrics` cannot see the fields that are filled in after it, such as `grad_norm`.
    if taken := scalars.keys() & added.keys():
        raise _name_is_taken(min(taken))
    return scalars | added


def _name_is_taken(name: str) -> ValueError:
    return ValueError(f"The report has a `{name}` already: give yours another name.")


def as_aux_loss(aux_loss: object) -> AuxLoss | None:
    """A user's `aux_loss` as an agent keeps it, or `None`."""
    if aux_loss is None:
        return None
    return as_function(aux_loss, "aux_loss(networks, transitions, key)")


def chosen_term(term: object, call: str, default: Callable[..., Tree], **settings: object) -> Tree:
    """A user's `term`, which is called as `call`, or else `default(**settings)`.

    A setting of `None` has not been given. Any other belongs to the default term alone.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    if term is None:
        return default(**given)
    if given:
        name = call.partition("(")[0]
        raise TypeError(
            f"`{min(given)}` is a setting of the default `{name}`, which you have replaced: leave "
            "it out, or give it to your own."
        )
    return as_function(term, call)


def checked_term(value: Any, shape: tuple[int, ...], name: str) -> Array:
    """A term's result as floats. A wrong shape would broadcast, and train on something else."""
    if not eqx.is_array_like(value) or jnp.shape(value) != shape:
        if shape:
            raise ValueError(
                f"`{name}` must give an array of shape {shape}, got {describe(value)}."
            )
        raise ValueError(
            f"`{name}` must give one number, got {describe(value)}: take the mean or the sum."
        )
    return jnp.asarray(value, default_float())


def checked_loss(result: Loss, shape: tuple[int, ...], name: str) -> tuple[Array, Metrics]:
    """Splits what the term `name` returned into its value, of this `shape`, and its metrics."""
    metrics = {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        result, metrics = result
    means = {key: jnp.mean(jnp.asarray(x, default_float())) for key, x in metrics.items()}
    return checked_term(result, shape, name), means


def checked_target(target: Tree, shape: tuple[int, ...], atoms: Array | None) -> Tree:
    """The result of a `td_target`: an array of `shape` or, if there are `atoms`, a distribution."""
    if atoms is None:
        return checked_term(target, shape, "td_target")
    if not isinstance(target, ReturnDistribution):
        raise TypeError(
            "For a network with atoms, `td_target` must give an `rl.ReturnDistribution`, got "
            f"{describe(target)}."
        )
    return target


def setting_at(path: str) -> Any:
    """An attribute for a setting that a part holds, so that it is found by its argument's name."""
    return property(operator.attrgetter(path), doc=f"The same as `{path}`.")


class AbstractLearningAgent(AbstractAgent):
    """An agent that learns by gradient descent. All of the library's are built on it.

    Attributes:
        learner: The main networks with their optimiser. It holds the learning rate and the clipping
            for any `Learner.follower` too.
        aux_loss: A further loss, or `None`.
        updates: The number of calls of `update` so far, which is what schedules count.
    """

    learner: Learner
    aux_loss: AuxLoss | None
    updates: eqx.AbstractVar[Integer[Array, "*members"]]
    learning_rate = setting_at("learner.learning_rate")
    max_grad_norm = setting_at("learner.max_grad_norm")

    @property
    def population_shape(self) -> tuple[int, ...]:
        return self.updates.shape

    @property
    def networks(self) -> Networks:
        """What `aux_loss` is given."""
        return self.learner.model

    def _apply(self, learner: Learner, grads: Gradients) -> Learner:
        rate = value_at(self.learning_rate, self.updates)
        return learner.apply_at(grads, rate, self.max_grad_norm)

    def descend(
        self, learner: Learner, loss: Callable[..., Tree], *args: Tree
    ) -> tuple[Learner, UpdateReport]:
        """`learner.step(loss, *args)` at this agent's rate. A report gains its `grad_norm`."""
        grads, aux = learner.gradients(loss, *args)
        if isinstance(aux, UpdateMetrics):
            weights, _ = split_weights(grads)
            aux = replace(aux, grad_norm=global_norm(weights))
        return self._apply(learner, grads), aux

    def descend_if_finite(
        self, learner: Learner, loss: Callable[..., Tree], *args: Tree
    ) -> tuple[Learner, UpdateReport, Scalar, Flag]:
        """`descend`, unless the gradient is not finite. Also gives its norm or 0, and if it was."""
        grads, aux = learner.gradients(loss, *args)
        weights, _ = split_weights(grads)
        norm = global_norm(weights)
        is_finite = jnp.isfinite(norm)
        learner = select(is_finite, self._apply(learner, grads), learner)
        return learner, aux, jnp.where(is_finite, norm, 0), is_finite

    def with_aux_loss(
        self, loss: Scalar, report: AnyReport, networks: Networks, transitions: Transition, key: Key
    ) -> tuple[Scalar, AnyReport]:
        """Adds any `aux_loss` to `loss`, and its value to `report`."""
        if self.aux_loss is None:
            return loss, report
        extra = self.aux_loss(networks, as_data(transitions, networks), extra_key(key, "aux_loss"))
        extra = checked_term(extra, (), "aux_loss").astype(loss.dtype)
        return loss + extra, replace(report, aux_loss=extra)

    @abc.abstractmethod
    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        """Raises if the networks do not fit these spaces."""

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        self.check_networks(observation_space, action_space)
        if self.aux_loss is not None:
            self._check_aux_loss(Spaces(observation_space, action_space))

    def _check_aux_loss(self, spaces: Spaces) -> None:
        example = example_transition(spaces, self), first_memory(self.networks)

        def on_a_batch(key: Key) -> Tree:
            steps, memory = jax.tree.map(lambda x: jnp.broadcast_to(x, (64, *x.shape)), example)
            sequences = jax.tree.map(lambda x: x[None], steps)
            networks, sequences = replay(self.networks, sequences, memory)
            steps = flatten_steps(sequences)
            return self.with_aux_loss(jnp.zeros(()), UpdateMetrics(), networks, steps, key)

        try:
            jax.eval_shape(on_a_batch, jr.key(0))
        except Exception as error:
            if has_memory(self.networks):
                hint = " One without a memory takes `obs.obs`."
            else:
                hint = ""
            error.add_note(
                "`aux_loss(networks, transitions, key)` is given the agent's networks, here "
                f"{describe(self.networks)}, and transitions with a leading batch axis. A network "
                f"takes one sample, so map it with `jax.vmap`.{hint}"
            )
            raise


def try_out(
    agent: AbstractAgent, obs: Obs, action_space: Space, value: Callable[[Obs], Tree]
) -> None:
    """Traces acting and `value` on `obs`, and checks that the action fits its space."""

    def both(key: Key) -> Tree:
        action, _, _ = agent.step(obs, agent.start(key=key), key=key)
        return conform(action, zeros(action_space), "action"), value(obs)

    jax.eval_shape(both, jr.key(0))
