"""The one collector of experience."""

from collections.abc import Iterable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float

from ..backend._kernels import fence, materialize, unroll
from ..backend._loops import any_member, in_own_call, scan_over
from ..backend._random import split
from ..support._arguments import as_count
from ..support._gradients import refuse_gradient
from ..support._tree import as_arrays, conform, default_float, replace, select
from ..support._types import Count, Flag, Key, Obs, Tree
from ._calls import check_single
from ._data import Transition
from ._env import (
    AbstractEnv,
    HasSpaces,
    State,
    check_is_env,
    checked_reset,
    checked_step,
    traceable,
)
from ._info import Info, check_has_info, check_same_keys, checked_info, info_read_by
from ._policy import (
    AbstractPolicy,
    Decision,
    Memory,
    Policy,
    as_policy,
    decide,
    random_action,
    weights_of,
)
from ._spaces import Space, zeros
from ._sums import compensated_add
from ._world import (
    active_in,
    agent_axes,
    by_side,
    checked_action,
    checked_obs,
    critic_obs,
    critic_space,
    for_each_agent,
)

_DISCRETE = (
    "The actions are discrete, so the environment gives no gradient with respect to the policy. To "
    "treat the steps as data, as in REINFORCE, use `jax.lax.stop_gradient` on them."
)


@final
class Carry(eqx.Module):
    """Where a rollout starts or has stopped.

    Attributes:
        state: The environment's state.
        obs: Its observation.
        memory: The policy's memory, at first `policy.start(key=key)`.
    """

    state: State
    obs: Obs
    memory: Memory = None


def begin(policy: AbstractPolicy, env: AbstractEnv, key: Key) -> Carry:
    """The carry at the start of an episode."""
    env_key, policy_key = split(key)
    state, obs = checked_reset(env, env_key)
    return as_arrays(Carry(state, checked_obs(env, obs), policy.start(key=policy_key)))


def rollout(
    policy: Policy,
    env: AbstractEnv,
    carry: Carry | None = None,
    *,
    steps: Count,
    key: Key,
    explore: bool = True,
    remat: bool = True,
    info: bool = True,
) -> tuple[Transition, Carry]:
    """Runs one policy in one environment; `jax.vmap` it for more.

    When an episode ends, the environment and the policy's memory start afresh from a new key. The
    result is differentiable wherever the environment is, and no gradient crosses a reset. A
    gradient with respect to a policy whose actions are discrete is an error.

    Args:
        policy: An `AbstractPolicy`, or a callable `policy(obs, key=key) -> action`.
        env: An `AbstractEnv`.
        carry: A `Carry` to go on from, such as an earlier call's. `None` starts an episode.
        steps: How many steps to take.
        key: Randomness for the policy, the environment and its resets.
        explore: Passed to the policy.
        remat: Whether a gradient keeps only each step's carry and computes the rest again, which
            takes far less memory and somewhat more time.
        info: Whether the transitions have each step's `info`.

    Returns:
        Transitions with a leading axis `[steps]`, and the `Carry` to go on from.
    """
    policy = as_policy(policy, "rollout")
    check_single(policy, "rollout")
    check_is_env(env)
    steps = as_count(steps, "steps")
    if carry is None:
        key, begin_key = split(key)
        carry = begin(policy, env, begin_key)
    first: Carry = as_arrays(carry)
    transitions, last = collect_steps(
        policy, env, first, steps, key, explore=explore, remat=remat, info=info
    )
    if any(map(eqx.is_inexact_array, jax.tree.leaves(transitions.action))):
        return transitions, last
    outcomes = replace(transitions, extras=None), replace(last, memory=None)
    outcomes = refuse_gradient(outcomes, weights_of(policy, first.obs), _DISCRETE)
    return replace(outcomes[0], extras=transitions.extras), replace(outcomes[1], memory=last.memory)


def collect_steps(
    policy: AbstractPolicy,
    env: AbstractEnv,
    first: Carry,
    steps: int,
    key: Key,
    *,
    explore: bool = True,
    remat: bool = True,
    joined: bool = False,
    info: bool = True,
) -> tuple[Transition, Carry]:
    """`rollout` for checked arguments. `joined` is that of `scan_over`, and saves kernels."""

    def step(carry: Carry, key: Key) -> tuple[Carry, Transition]:
        carry, transition = take_step(
            policy, env, carry, key, explore=explore, restart=True, joined=joined
        )
        if not info:
            transition = replace(transition, info=None)
        return carry, transition

    if steps == 1:
        last, transitions = step(first, split(key, 1)[0])
        transitions = jax.tree.map(lambda x: jnp.asarray(x)[None], transitions)
    else:
        body = jax.checkpoint(step, prevent_cse=False) if remat else step
        last, transitions = scan_over(body, first, split(key, steps), joined=joined)
    if transitions.info:  # The step was traced once, and Python's own state may decide its keys.
        check_same_keys(transitions.info, example_info(env))
    return transitions, last


def take_step(
    policy: AbstractPolicy,
    env: AbstractEnv,
    carry: Carry,
    key: Key,
    *,
    explore: bool,
    restart: bool,
    joined: bool = False,
) -> tuple[Carry, Transition]:
    """One step of `rollout`. Without `restart`, `carry` stays as it is at an episode's end."""
    policy_key, env_key, reset_key = split(key, 3)

    def act() -> Decision:
        how = {"key": policy_key, "explore": explore}
        action, memory, extras = decide(policy, env, carry.state, carry.obs, carry.memory, **how)
        return checked_action(env, carry.obs, action), memory, extras

    action, memory, extras = in_own_call(act)
    state, outcome = in_own_call(lambda: checked_step(env, carry.state, action, env_key))
    moved = conform(Carry(state, outcome.obs, memory), carry, "next")
    transition = Transition(
        obs=carry.obs,
        action=action,
        reward=for_each_agent(env, carry.obs, outcome.reward, default_float(), "reward"),
        next_obs=moved.obs,
        terminated=conform(outcome.terminated, jnp.array(False), "terminated"),
        truncated=conform(outcome.truncated, jnp.array(False), "truncated"),
        extras=extras,
        info=checked_info(outcome, agent_axes(env, carry.obs)),
        active=active_in(env, carry.state, carry.obs),
        next_active=active_in(env, moved.state, moved.obs),
    )
    if explore and policy.needs.central_critic:
        now, ahead = (critic_obs(env, x.state, x.obs) for x in (carry, moved))
        transition = replace(transition, critic_obs=now, next_critic_obs=ahead)
    if joined:
        moved, made = materialize((moved, replace(transition, obs=None)))
        transition = replace(made, obs=carry.obs)
    if restart:
        done = transition.terminated | transition.truncated
        return in_own_call(lambda: _restart_if(done, policy, env, moved, reset_key)), transition
    # Without a fence, the dynamics are compiled again for each array that depends on the end.
    transition = replace(transition, terminated=fence(transition.terminated))
    return select(transition.terminated | transition.truncated, carry, moved), transition


def _restart_if(
    done: Flag, policy: AbstractPolicy, env: AbstractEnv, carry: Carry, key: Key
) -> Carry:
    def restart() -> Carry:
        return select(done, begin(policy, env, key), carry)

    if env.costly_reset:
        return jax.lax.cond(any_member(done), restart, lambda: carry)
    return restart()


def track_returns(
    running: Float[Array, "*agents"], error: Float[Array, "*agents"], transitions: Transition
) -> tuple[tuple[Array, Array], Float[Array, "num_steps ..."]]:
    """Adds a rollout's rewards to `running + error`, the return of the episode under way.

    Returns the new pair and, for each step, the return of the episode that ended there or 0.
    """

    def step(
        pair: tuple[Array, Array], x: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        reward, done = x
        total, error = compensated_add(*pair, reward)
        return (jnp.where(done, 0, total), jnp.where(done, 0, error)), jnp.where(done, total, 0)

    done = transitions.terminated | transitions.truncated
    return jax.lax.scan(step, (running, error), (transitions.reward, done), unroll=unroll())


def example_info(env: AbstractEnv) -> Info | None:
    """Zeros in place of the info of a step."""

    def one_step(env: AbstractEnv, key: Key) -> Info | None:
        state, obs = checked_reset(env, key)
        step = checked_step(env, as_arrays(state), random_action(env, obs, key=key), key)[1]
        return checked_info(step, agent_axes(env, obs))

    shapes = eqx.filter_eval_shape(one_step, env, jr.key(0))
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def example_transition(
    env: HasSpaces, agent: Policy | None = None, *, info: bool | Iterable[str] = False
) -> Tree:
    """One `Transition` of zeros, from which to build a buffer.

    In a shared world it is one agent's, and in one with sides there is a dict of them.

    Args:
        env: Anything with the two spaces.
        agent: The example has room for its extras, for the entries of `info` that its parts name
            in `reads_info`, and for what its central critic sees.
        info: Further entries of `info` to store, or `True` for all of an `AbstractEnv`'s.
    """
    policy = None
    if agent is not None:
        policy = as_policy(agent, "example_transition")
        check_single(policy, "example_transition")
    stored_info = _info_to_store(env, policy, info)
    env = traceable(env)
    reward = jnp.zeros((), default_float())
    ended = jnp.array(False)
    active = None
    if isinstance(env, AbstractEnv) and env._agents_can_leave:
        active = jnp.array(True)

    def example(side: HasSpaces) -> Transition:
        obs = zeros(side.observation_space)
        action = zeros(side.action_space)
        return Transition(obs, action, reward, obs, ended, ended, None, stored_info, active=active)

    def with_critic_obs(_: HasSpaces, step: Transition, space: Space) -> Transition:
        return replace(step, critic_obs=zeros(space), next_critic_obs=zeros(space))

    step = by_side(example, env)
    if policy is None:
        return as_arrays(step)
    if policy.needs.central_critic and isinstance(env, AbstractEnv):
        step = by_side(with_critic_obs, env, step, critic_space(env))
    return as_arrays(policy.example_step(step))


def _info_to_store(
    env: HasSpaces, policy: AbstractPolicy | None, info: bool | Iterable[str]
) -> Info | None:
    names = info_read_by(policy)
    if isinstance(info, str):
        names.append(info)
    elif isinstance(info, Iterable):
        names.extend(info)
    wants_all = not isinstance(info, Iterable) and bool(info)
    if not names and not wants_all:
        return None
    if not isinstance(env, AbstractEnv):
        # What a host environment reports shows only once it has been stepped.
        if wants_all:
            raise TypeError(
                "Only an `rl.AbstractEnv` can list its info. Name the entries to store, as in "
                '`info=["cost"]`.'
            )
        return {name: jnp.zeros((), default_float()) for name in names}
    available = example_info(env) or {}
    check_has_info(names, available)
    if wants_all:
        names = list(available)
    return {name: jnp.zeros((), available[name].dtype) for name in names} or None
