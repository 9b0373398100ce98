"""An environment made of learned dynamics."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from ..backend._random import fused, random_index, split
from ..core._data import Step, Transition, with_finite_ends
from ..core._env import AbstractEnv, State
from ..core._population import member
from ..core._spaces import Box, Discrete, Space, flatten_space, sample, zeros
from ..core._sums import Moments
from ..networks._dynamics import GaussianMLP
from ..support._arguments import as_count
from ..support._tree import conform, copy, default_float, replace
from ..support._types import Action, Activation, Count, Counts, Key, Obs, Scalar, Tree


@final
class DynamicsEnsemble(AbstractEnv):
    """Probabilistic models of the next observation, as an environment whose state is its `obs`.

    Each model predicts a Gaussian over the change in the observation and, unless it is known, the
    reward. Inputs and targets are normalised by statistics that `observe` collects. Each `step`
    draws one of the models and then samples from it.

    Args:
        observation_space: `Box`es of floats, nested or not.
        action_space: A `Box` or a `Discrete` space.
        num_models: How many models there are.
        hidden: The widths of their hidden layers.
        activation: Applied after each hidden layer.
        reward: `reward(obs, action, next_obs)`, if it is known; otherwise it is learned.
        terminated: `terminated(next_obs)`. It is never learned: without it, nothing terminates.
        key: For the initial weights.
    """

    networks: GaussianMLP
    observation_space: Space
    action_space: Space
    reward: Callable[[Obs, Action, Obs], ArrayLike] | None
    terminated: Callable[[Obs], ArrayLike] | None
    _inputs: Moments
    _targets: Moments
    num_models: int = eqx.field(static=True)

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        num_models: Count = 5,
        hidden: Counts = (64, 64),
        activation: Activation = jax.nn.silu,
        reward: Callable[[Obs, Action, Obs], ArrayLike] | None = None,
        terminated: Callable[[Obs], ArrayLike] | None = None,
        key: Key,
    ):
        for part in flatten_space(observation_space)[0]:
            if not isinstance(part, Box) or not jnp.issubdtype(part.dtype, jnp.floating):
                raise TypeError(
                    f"A DynamicsEnsemble predicts real numbers, so it cannot model {part!r}: make "
                    "every part of the observation a `Box` of floats."
                )
        self.observation_space, self.action_space = copy((observation_space, action_space))
        self.reward, self.terminated = copy((reward, terminated))
        self.num_models = as_count(num_models, "num_models")
        obs = zeros(observation_space)
        in_size = len(self.inputs_of(obs, zeros(action_space)))
        out_size = len(_flat(obs)) + (reward is None)
        self._inputs = Moments((in_size,))
        self._targets = Moments((out_size,))
        make = jax.vmap(lambda key: GaussianMLP(in_size, out_size, hidden, activation, key))
        self.networks = make(split(key, self.num_models))

    def inputs_of(self, obs: Obs, action: Action) -> Float[Array, " inputs"]:
        """The vector that the models read, before it is normalised."""
        obs = conform(obs, zeros(self.observation_space), "obs")
        action = conform(action, zeros(self.action_space), "action")
        if isinstance(self.action_space, Discrete):
            action = jax.nn.one_hot(action, self.action_space.n)
        return _flat((obs, action))

    def _example(self, step: Transition) -> tuple[Array, Array]:
        """The input and the target in one transition, before they are normalised."""
        change = _flat(with_finite_ends(step).next_obs) - _flat(step.obs)
        if self.reward is None:
            target = _flat((change, step.reward))
        else:
            target = change
        return self.inputs_of(step.obs, step.action), target

    def observe(self, transitions: Transition) -> "DynamicsEnsemble":
        """Adds transitions, along one leading axis, to the statistics."""
        inputs, targets = jax.vmap(self._example)(transitions)
        where = transitions.active
        inputs = self._inputs.add(inputs, where)
        targets = self._targets.add(targets, where)
        return replace(self, _inputs=inputs, _targets=targets)

    def loss_of(self, network: GaussianMLP, step: Transition) -> tuple[Scalar, Scalar]:
        """One model's negative log-likelihood of one transition, and its squared error."""
        inputs, target = self._example(step)
        mean, log_variance = network(self._inputs.standardize_input(inputs))
        errors = (mean - self._targets.standardize(target)) ** 2
        return jnp.mean(errors * jnp.exp(-log_variance) + log_variance) / 2, errors.mean()

    @property
    def takes_turns(self) -> bool:
        return False

    def reset(self, *, key: Key) -> tuple[State, Obs]:
        """A draw from the observation space: where episodes really start is not learned."""
        obs = sample(self.observation_space, key=key)
        return obs, obs

    def step(self, state: State, action: Action, *, key: Key) -> tuple[State, Step]:
        model_key, noise_key = split(key)
        network = member(self.networks, random_index(model_key, self.num_models))
        mean, log_variance = network(self._inputs.standardize_input(self.inputs_of(state, action)))
        noise = jr.normal(fused(noise_key), mean.shape, mean.dtype)
        outputs = self._targets.restore(mean + jnp.exp(log_variance / 2) * noise)
        flat, unflatten = ravel_pytree(state)
        obs = unflatten(flat + outputs[: len(flat)].astype(flat.dtype))
        if self.reward is None:
            reward = outputs[-1]
        else:
            reward = self.reward(state, action, obs)
        if self.terminated is None:
            terminated = False
        else:
            terminated = self.terminated(obs)
        return obs, Step(obs, reward, terminated, False)


def _flat(tree: Tree) -> Float[Array, " size"]:
    return jnp.concatenate([jnp.ravel(x).astype(default_float()) for x in jax.tree.leaves(tree)])
