"""The records that pass between environments, buffers and agents."""

from typing import Any, TypeAlias, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from ..support._tree import replace
from ..support._types import Action, Items, Legal, Obs, Tree

Extras: TypeAlias = Any


@final
class Masked(eqx.Module):
    """An observation with the actions that are legal in it, as booleans `[actions]`.

    A Q-network is given `obs` alone, and an actor or a critic the whole, which `Encoder` unwraps.
    Its space is `Masked(space, Box(False, True, (actions,), bool))`.

    For a dict or tuple of actions, `legal` is a dict or tuple too, with `None` for a part that has
    no mask. That of a `Box` of integers has a last axis for the values of each entry.
    """

    obs: Obs
    legal: Legal


def unmask(obs: Obs) -> tuple[Obs, Legal]:
    """Splits a `Masked` observation or space into `(obs, legal)`; others give `(obs, None)`."""
    if isinstance(obs, Masked):
        return (obs.obs, obs.legal)
    return (obs, None)


def remask(obs: Obs, like: Obs) -> Obs:
    """`obs` with the mask of `like`, if that has one."""
    if isinstance(like, Masked):
        return Masked(obs, like.legal)
    return obs


@final
class Step(eqx.Module):
    """What an environment answers to an action.

    Attributes:
        obs: The true successor, also when the episode ends here.
        reward: A scalar.
        terminated: The task is over, so no reward can follow.
        truncated: The episode was cut short, so values still bootstrap from `obs`.
        info: Further scalars by name, such as `{"success": x}`, with the same keys at every step.
            `train` records those of each episode's last step. In a shared world, an entry may have
            a value for each agent.
    """

    obs: Obs
    reward: Any
    terminated: Any
    truncated: Any
    info: Any = None


@final
class Transition(eqx.Module):
    """One step of experience, or many along leading axes.

    `next_obs` is always the true successor, never the start of the next episode. `extras` is
    whatever the policy asked to have stored, such as a log-probability. `info` is the `Step`'s,
    of which a buffer keeps the entries that its example has.

    In a world that agents can leave, `active` and `next_active` say who is in it before and after
    the step. `critic_obs` and `next_critic_obs` are there for an agent with a central critic.
    `novelty` is what an episodic bonus of `Curiosity` made of the step.
    """

    obs: Obs
    action: Action
    reward: Any
    next_obs: Obs
    terminated: Any
    truncated: Any
    extras: Extras = None
    info: Any = None
    active: Any = eqx.field(default=None, kw_only=True)
    next_active: Any = eqx.field(default=None, kw_only=True)
    critic_obs: Obs = eqx.field(default=None, kw_only=True)
    next_critic_obs: Obs = eqx.field(default=None, kw_only=True)
    novelty: Any = eqx.field(default=None, kw_only=True)


@final
class Batch(eqx.Module):
    """A sample from a buffer.

    Attributes:
        items: With leading axes `[batch]`, or `[batch, window]` for consecutive steps.
        mask: With the same leading axes; false from where a window passes the newest step.
        weights: Importance weights, `[batch]`.
        ids: A PyTree of `[batch]` arrays, to hand back to `update_priorities`.
    """

    items: Items
    mask: Any
    weights: Any
    ids: Tree


@final
class StoredMemory(eqx.Module):
    """Extras that a buffer keeps only for every `stride`-th step, where it begins all its windows.

    Each step of a sampled window shows the `memory` of the window's first.
    """

    memory: Tree
    stride: int = eqx.field(static=True)


def flatten_steps(steps: Tree) -> Tree:
    """Arrays `[steps, envs, ...]` as `[steps * envs, ...]`."""
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), steps)


def first_steps(windows: Tree) -> Tree:
    """The first step of each of the windows `[batch, window, ...]`."""
    return jax.tree.map(lambda x: x[:, 0], windows)


def with_finite_ends(steps: Transition) -> Transition:
    """`steps`, with `obs` in place of whatever is not finite in a terminal `next_obs`.

    What follows a termination may be NaN. That matters to a model of the successors, and to any
    statistics of a batch.
    """

    def finite(before: Array, after: Array) -> Array:
        if not jnp.issubdtype(after.dtype, jnp.floating):
            return after
        ended = jnp.expand_dims(steps.terminated, range(jnp.ndim(steps.terminated), after.ndim))
        return jnp.where(ended & ~jnp.isfinite(after), before, after)

    return replace(steps, next_obs=jax.tree.map(finite, steps.obs, steps.next_obs))


def stand_ins(is_kept: Bool[Array, " batch"]) -> Integer[Array, " batch"]:
    """Rows that replace each sample that is not kept with one that is, taking those in turn."""
    kept = jnp.flatnonzero(is_kept, size=len(is_kept))
    others = kept[(jnp.cumsum(~is_kept) - 1) % jnp.maximum(is_kept.sum(), 1)]
    return jnp.where(is_kept, jnp.arange(len(is_kept)), others)


def windows_of(batch: Batch, window: int, may_pad: bool = False) -> tuple[Transition, Tree]:
    """A batch's transitions and mask as `[batch, window, ...]`, with their shapes checked.

    With `may_pad`, shorter windows are taken to end where the stored data does.
    """
    items, mask = jax.tree.map(jnp.asarray, (batch.items, batch.mask))
    if not isinstance(items, Transition):
        raise TypeError(
            f"Agents learn from `Transition`s, but the batch holds a {type(items).__name__}: build "
            "the buffer from `rl.example_transition(env, agent)`."
        )
    names = "reward", "terminated", "truncated"
    shapes = {f"items.{name}": (getattr(items, name).shape, mask.shape) for name in names}
    shapes["weights"] = jnp.shape(batch.weights), mask.shape[:1]
    for name, (given, expected) in shapes.items():
        if given != expected:
            raise ValueError(f"`batch.{name}` has shape {given}, but {expected} was expected.")
    if mask.ndim == 1:
        items, mask = jax.tree.map(lambda x: x[:, None], (items, mask))
    if may_pad and (length := mask.shape[1]) < window:
        steps = jnp.arange(window)
        items, mask = jax.tree.map(lambda x: x[:, jnp.minimum(steps, length - 1)], (items, mask))
        mask &= (steps < length)[None]
    if mask.shape[1] < window:
        raise ValueError(
            f"This agent needs windows of {window} steps, but the batch has {mask.shape[1]}: "
            "sample with `window=agent.window`."
        )
    return jax.tree.map(lambda x: x[:, :window], (items, mask))
