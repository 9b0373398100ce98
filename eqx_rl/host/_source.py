"""Collecting from environments on the host, from inside a compiled loop."""

import enum
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float

from ..backend._data_axis import spread
from ..backend._loops import any_member
from ..backend._random import fused, split, unfused
from ..core._data import Extras, Transition
from ..core._policy import AbstractPolicy, Decision, Memory
from ..core._spaces import Box, Space, flatten_space
from ..core._world import checked_action
from ..runs._source import AbstractSource
from ..runs._totals import Ended
from ..support._tree import as_arrays, conform, default_float, replace, select
from ..support._types import Action, Flag, Key, Leaf, Obs, Self, Tree
from ._channel import call_host
from ._fixed import AbstractFixedEnv


class Status(enum.IntEnum):
    """What the host says after a step."""

    STOP = 0  # The zeros after an error say this too.
    GO_ON = 1
    COMPLETE = 2


@final
class Link(eqx.Module):
    """What one member carries from one step on the host to the next.

    Attributes:
        address: For `call_host`.
        obs: The view of each environment.
        memory: The policy's, in each.
        is_starting: Where that has to start afresh.
        count: The steps so far, which their keys follow from.
        status: The host's last `Status`.
    """

    address: Leaf
    obs: Obs
    memory: Memory
    is_starting: Leaf
    count: Leaf
    status: Leaf


def first_link(policy: AbstractPolicy, env: AbstractFixedEnv, num_envs: int) -> Link:
    """It is for `eval_shape`."""
    keys = split(jr.key(0), num_envs)
    return Link(
        address=jnp.zeros(2, jnp.int32),
        obs=jax.vmap(lambda _: env.blank_view())(keys),
        memory=jax.vmap(lambda key: as_arrays(policy.start(key=key)))(keys),
        is_starting=jnp.ones(num_envs, bool),
        count=jnp.zeros((), jnp.uint32),
        status=jnp.zeros((), jnp.int32),
    )


@eqx.filter_jit  # So that finding the shapes of its extras costs no second trace.
def act(
    policy: AbstractPolicy, env: AbstractFixedEnv, link: Link, key: Key, explore: bool
) -> Decision:
    """`policy.step` in each of a member's environments."""

    def one(view: Tree, memory: Memory, is_starting: Array, key: Key) -> Decision:
        obs = env.obs_in(view)
        start_key, step_key = split(key)
        memory = select(is_starting, as_arrays(policy.start(key=start_key)), memory)
        action, memory, extras = policy.step(obs, memory, key=step_key, explore=explore)
        action = checked_action(env, obs, action)
        return _without_nan(action, env.action_space), as_arrays(memory), as_arrays(extras)

    keys = split(unfused(jr.fold_in(fused(key), link.count)), len(link.is_starting))
    return jax.vmap(one)(*spread((link.obs, link.memory, link.is_starting, keys)))


def step_until_complete(
    policy: AbstractPolicy,
    env: AbstractFixedEnv,
    link: Link,
    key: Key,
    *,
    explore: bool,
    sends_extras: bool,
    like: Tree = None,
) -> tuple[Link, Tree]:
    """Acts, and calls the host's "step", for as long as that says `GO_ON`.

    Also returns what else the last answer held, which has the shapes `like`.
    """
    shapes = jax.eval_shape(lambda: (link.status, link.obs, link.is_starting)), like

    def step(carry: tuple[Link, Tree]) -> tuple[Link, Tree]:
        link, _ = carry
        action, memory, extras = act(policy, env, link, key, explore)
        inputs = link.count, action, extras if sends_extras else None
        (status, obs, is_starting), rest = call_host(link.address, "step", inputs, shapes)
        memory = conform(memory, link.memory, "memory")
        return Link(link.address, obs, memory, is_starting, link.count + 1, status), rest

    def goes_on(carry: tuple[Link, Tree]) -> Flag:
        link, _ = carry
        return any_member(link.status == Status.GO_ON.value)

    link = replace(link, status=jnp.int32(Status.GO_ON.value))
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)
    return jax.lax.while_loop(goes_on, step, (link, blank))


@final
class Connection(eqx.Module):
    """What a `HostSource` has during a chunk.

    Attributes:
        link: The episodes under way.
        is_after_a_break: Whether those do not follow on from the member's stored steps.
        ended: The three sums of `Ended`, for the last rollout.
        info_names: The entries of `info` that the steps are to have.
    """

    link: Link
    is_after_a_break: Leaf
    ended: Leaf
    info_names: tuple[str, ...] = eqx.field(static=True)


class AbstractHostSource(AbstractSource):
    """Between chunks, the episodes under way are kept with the environment, as they are no arrays.

    Attributes:
        token: Its identity tells a session whether those episodes are this run's.
    """

    token: Float[Array, "*members envs"]
    connection: Connection | None
    can_fail = True

    @property
    def num_envs(self) -> int:
        return self.token.shape[-1]

    @property
    def _connected(self) -> Connection:
        if self.connection is None:
            raise TypeError(
                "This environment is stepped on the host, so its run has no pure `step`. "
                "Call `rl.train(run, run.steps_per_iteration)` instead."
            )
        return self.connection

    @property
    def has_succeeded(self) -> Flag:
        return self._connected.link.status == Status.COMPLETE.value

    @property
    def is_after_a_break(self) -> Flag:
        return self._connected.is_after_a_break

    def collect(
        self, policy: AbstractPolicy, env: Tree, steps: int, key: Key, for_gradients: bool
    ) -> tuple[Transition, Self]:
        connection = self._connected
        action, _, extras = eqx.filter_eval_shape(act, policy, env, connection.link, key, True)
        like = self._rollout_shapes(env, action, extras, steps)
        # A rollout of one step comes with the answer to that, which saves every second call.
        link, rollout = step_until_complete(
            policy,
            env,
            connection.link,
            key,
            explore=True,
            sends_extras=True,
            like=like if steps == 1 else None,
        )
        if steps > 1:
            status_like = jax.ShapeDtypeStruct((), jnp.int32)
            status, rollout = call_host(link.address, "rollout", link.count, (status_like, like))
            link = replace(link, status=status)
        fields, ended = rollout
        transitions = env.completed(Transition(*jax.tree.map(lambda x: x.swapaxes(0, 1), fields)))
        return transitions, replace(self, connection=replace(connection, link=link, ended=ended))

    def _rollout_shapes(
        self, env: AbstractFixedEnv, action: Action, extras: Extras, steps: int
    ) -> Tree:
        """The fields of transitions `[envs, steps]`, and the sums of `Ended`."""
        view = self._connected.link.obs
        number = jax.ShapeDtypeStruct((self.num_envs, *env.agents), default_float())
        flag = jax.ShapeDtypeStruct((self.num_envs,), bool)
        info = dict.fromkeys(self._connected.info_names, number) or None
        fields = view, action, number, view, flag, flag, extras, info

        def stacked(x: Leaf) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.num_envs, steps, *x.shape[1:]), x.dtype)

        return jax.tree.map(stacked, fields), jax.ShapeDtypeStruct((3,), default_float())

    def count_episodes(self, transitions: Transition) -> tuple[Self, Ended]:
        episodes, total_return, total_length = self._connected.ended
        return self, Ended(episodes.astype(jnp.int32), total_return, total_length)


def _without_nan(action: Action, space: Space) -> Action:
    """A diverged member's NaN would raise in its environment, and so stop all the members."""

    def mend(x: Array, part: Leaf) -> Array:
        is_float = isinstance(part, Box) and eqx.is_inexact_array(x)
        if is_float:
            return jnp.where(
                jnp.isnan(x), jnp.broadcast_to(jnp.clip(0, part.low, part.high), x.shape), x
            )
        return x

    parts, structure = flatten_space(space)
    return structure.unflatten(map(mend, jax.tree.leaves(action), parts))
