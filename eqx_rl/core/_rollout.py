"""The one collector of experience."""

from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float

from ._arguments import as_count
from ._data import Transition
from ._env import AbstractEnv, agent_axes, check_is_env
from ._policy import AbstractPolicy, as_policy, check_single
from ._random import split
from ._spaces import zeros
from ._structure import conform
from ._tree import as_arrays, scan, select
from ._types import Count, Key, Memory, Obs, State, default_float


@final
class Carry(eqx.Module):
    """Where a rollout stopped: the environment's state, its observation, the policy's memory."""

    state: State
    obs: Obs
    memory: Memory


def begin(policy: AbstractPolicy, env: AbstractEnv, key: Key) -> Carry:
    """The carry at the start of an episode."""
    env_key, policy_key = split(key)
    state, obs = env.reset(key=env_key)
    obs = conform(obs, zeros(env.observation_space), "obs", agent_axes(env, obs))
    return as_arrays(Carry(state, obs, policy.start(key=policy_key)))


def rollout(
    policy: Any,
    env: Any,
    carry: Carry | None = None,
    *,
    steps: Count,
    key: Key,
    explore: bool = True,
) -> tuple[Transition, Carry]:
    """Runs one policy in one environment; `jax.vmap` it for more.

    When an episode ends, the environment and the policy's memory start afresh from a new key. The
    result is differentiable wherever the environment is, and no gradient crosses a reset.

    Args:
        policy: An `AbstractPolicy`, or a callable `policy(obs, key=key) -> action`.
        env: An `AbstractEnv`.
        carry: What an earlier call returned, to go on from there. `None` starts an episode.
        steps: How many steps to take.
        key: Randomness for the policy, the environment and its resets.
        explore: Passed to the policy.

    Returns:
        Transitions with a leading axis `[steps]`, and the carry to go on from. The carry has the
        attributes `state`, `obs` and `memory`.
    """
    policy = as_policy(policy, "rollout")
    check_single(policy, "rollout")
    check_is_env(env)
    if carry is None:
        key, begin_key = split(key)
        carry = begin(policy, env, begin_key)
    agents = agent_axes(env, carry.obs)

    def step(carry: Carry, key: Key) -> tuple[Carry, Transition]:
        policy_key, env_key, reset_key = split(key, 3)
        action, memory, extras = policy.step(
            carry.obs, carry.memory, key=policy_key, explore=explore
        )
        action = conform(action, zeros(env.action_space), "action", agents)
        state, outcome = env.step(carry.state, action, key=env_key)
        moved = conform(Carry(state, outcome.obs, memory), carry, "next")
        transition = Transition(
            obs=carry.obs,
            action=action,
            reward=conform(outcome.reward, jnp.zeros(agents, default_float()), "reward"),
            next_obs=moved.obs,
            terminated=conform(outcome.terminated, jnp.array(False), "terminated"),
            truncated=conform(outcome.truncated, jnp.array(False), "truncated"),
            extras=extras,
        )
        done = transition.terminated | transition.truncated
        return select(done, begin(policy, env, reset_key), moved), transition

    carry, transitions = scan(step, carry, as_count(steps, "steps"), key=key)
    return transitions, carry


def track_returns(
    running: Float[Array, "*agents"], transitions: Transition
) -> tuple[Float[Array, "*agents"], Float[Array, "num_steps ..."]]:
    """Adds a rollout's rewards to the `running` return of the episode under way.

    Returns the new running return and, for each step, that of the episode that ended there or 0.
    """

    def step(running: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, done = x
        total = running + reward
        return jnp.where(done, 0, total), jnp.where(done, total, 0)

    done = transitions.terminated | transitions.truncated
    return jax.lax.scan(step, running, (transitions.reward, done))


def example_transition(env: Any, agent: Any = None) -> Transition:
    """One transition of zeros, from which to build a buffer.

    It has room for the extras of `agent`, if one is given. In a shared world it is one agent's,
    so give one agent rather than the team.
    """
    obs, action = zeros(env.observation_space), zeros(env.action_space)
    extras = None
    if agent is not None:
        policy = as_policy(agent, "example_transition")
        check_single(policy, "example_transition")
        shapes = eqx.filter_eval_shape(
            lambda key: as_arrays(policy.step(obs, policy.start(key=key), key=key)[2]), jr.key(0)
        )
        extras = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    reward, no = jnp.zeros((), default_float()), jnp.array(False)
    return as_arrays(Transition(obs, action, reward, obs, no, no, extras))
