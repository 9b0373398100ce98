"""Soft actor-critic with batch-normalised critics."""

import functools
from typing import final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ..backend._random import split
from ..core._calls import call, map_batch
from ..core._data import Transition, first_steps
from ..core._learner import Optimizer
from ..core._schedules import LinearSchedule, Schedule
from ..core._target import Target
from ..core._unlearned import in_training
from ..losses._distributional import categorical_loss
from ..losses._n_step import NStep, multi_n_step
from ..losses._td import bootstrapped
from ..networks._critics import values_of
from ..networks._distribution_actor import check_actor, with_method
from ..networks._parts import shared_parts
from ..networks._roles import Critics, DistributionFunction, ReparameterizedActor
from ..support._arguments import as_coefficient
from ..support._gradients import detach
from ..support._types import Action, Coefficient, Count, Counts, Key, Number, Obs, Scalar, Tree
from ._actor_critic import CriticTerms, values_from
from ._learning import AuxLoss
from ._soft_actor_critic import AbstractSoftActorCritic


@final
class XQC(AbstractSoftActorCritic):
    """XQC (Palenicek et al., 2025), of which CrossQ (Bhatt et al., 2024) is a setting.

    It is `SAC`, except that `(s, a)` and `(s_n, a')` pass through the critics as one batch, and
    through their targets too, so that batch norm treats both alike. Critics with atoms learn the
    targets' distribution, by `categorical_loss`. Put the agent in `ScaledRewards`, with the
    critics' `max_value` as `max_return`, so that returns fit the atoms.

    Args:
        actor: As for `SAC`. XQC's has `batch_norm` and `weight_norm`.
        critics: As for `SAC`. XQC's have `batch_norm`, `weight_norm` and `num_atoms`, and CrossQ's
            only the first. Your own may have `atoms`, and logits from `outputs(obs, action)`.
        learning_rate: By default it falls from 0.002 to 0.0002 over 96,000 updates, and stays.
        n_steps: As for `SAC`, but by default 2.
        tau: As for `SAC`, or `None` for no target critics, as in CrossQ.
        pessimism: At 1 the critics learn from the target with the lowest mean, at 0 from the
            average of the targets, and in between from a mixture of the two.
        target_entropy: By default half of `SAC`'s, for actions scaled to [-1, 1].

    The other arguments are those of `SAC`.

    Example:
        ```python
        spaces, norms = (rl.Box(-1, 1, (3,)), rl.Box(-2, 2, (1,))), {"batch_norm": True}
        critics = rl.CriticEnsemble(*spaces, **norms, num_atoms=101, key=key)
        agent = rl.XQC(rl.GaussianActor(*spaces, **norms, key=key), critics)
        ```
    """

    pessimism: Coefficient

    _default_n_steps = 2
    _is_branchless = True

    def __init__(
        self,
        actor: ReparameterizedActor | DistributionFunction,
        critics: Critics,
        *,
        learning_rate: Schedule | None = None,
        gamma: Number = 0.99,
        n_steps: Counts | None = None,
        actor_period: Number = 3,
        tau: Number | None = 0.01,
        pessimism: Number = 0.3,
        temperature: Number = 0.01,
        learn_temperature: bool = True,
        target_entropy: Number | None = None,
        pessimistic_actor: bool = True,
        hold_noise: Count = 64,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        aux_loss: AuxLoss | None = None,
        share_encoder: bool | None = None,
    ):
        check_actor(actor, ("sample",), "rl.GaussianActor")
        if learning_rate is None:
            learning_rate = LinearSchedule(2e-3, 2e-4, 96_000)
        self._set_learner(critics, learning_rate, optimizer, max_grad_norm, aux_loss)
        self._set_actor(
            actor, shared_parts(critics, actor, share_encoder), actor_period, hold_noise
        )
        self._set_targets(gamma, n_steps, None if tau is None else Target(self.critics, tau=tau))
        self._set_temperature(temperature, learn_temperature, target_entropy, per_action=-0.5)
        self.pessimism = as_coefficient(pessimism, "pessimism", high=1.0)
        self.pessimistic_actor = pessimistic_actor

    def _critic_terms(
        self, critics: Tree, windows: Transition, mask: Array, key: Key, batch_key: Key
    ) -> CriticTerms:
        first, (action_key, target_key) = first_steps(windows), split(batch_key)
        aheads = jax.vmap(lambda w, m: multi_n_step(w, self.gamma, m, self.n_steps))(windows, mask)
        ahead, actor = _concatenate(*aheads), with_method(self.actor, "sample")
        draw = lambda obs, key: actor.sample(obs, key=key)  # noqa: E731
        next_actions, log_probs = map_batch(draw, ahead.next_obs, key=action_key)
        pairs = _concatenate((first.obs, first.action), (ahead.next_obs, next_actions))
        outputs = targets = map_batch(functools.partial(_outputs, critics), *pairs, key=key)
        if self._target is not None:
            predict = functools.partial(_outputs, in_training(self.target_critics, records=False))
            targets = map_batch(predict, *pairs, key=target_key)
        size = len(mask)
        later = jax.tree.map(
            lambda x: x.reshape(-1, size, *x.shape[1:]), (ahead, targets[size:], log_probs)
        )
        each = jax.vmap(jax.vmap(self._terms, (None, 0, 0, 0)), (0, 1, 1, 1))
        losses, errors, values = each(outputs[:size], *later)
        return losses, errors, values[:, 0], -log_probs

    def _terms(
        self, outputs: Array, ahead: NStep, next_outputs: Array, log_prob: Scalar
    ) -> tuple[Float[Array, " critics"], ...]:
        """Each critic's loss, TD error and value, for one sample and one length of return."""
        atoms, bonus = getattr(self.critics, "atoms", None), -self.temperature * log_prob
        values, next_values = values_of(outputs, atoms), values_of(next_outputs, atoms)
        lowest = jax.nn.one_hot(jnp.argmin(next_values), len(next_values))
        weights = self.pessimism * lowest + (1 - self.pessimism) / len(next_values)
        next_value = jnp.sum(weights * next_values)
        target = bootstrapped(ahead.reward, ahead.discount, next_value + bonus)
        errors = values - detach(target, beside=values)
        if atoms is None:
            return errors**2 / 2, errors, values
        probs = jnp.sum(weights[:, None] * jax.nn.softmax(next_outputs), 0)
        returns = bootstrapped(ahead.reward, ahead.discount, atoms + bonus)
        losses = jax.vmap(lambda logits: categorical_loss(logits, atoms, probs, returns))(outputs)
        return losses, errors, values


def _concatenate(*trees: Tree) -> Tree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, dtype=parts[-1].dtype), *trees)


def _outputs(critics: Tree, obs: Obs, action: Action, key: Key) -> Float[Array, "critics outputs"]:
    if getattr(critics, "atoms", None) is None:
        return values_from(critics, obs, action, key)[:, None]
    return call(critics, obs, action, key=key, method="outputs")
