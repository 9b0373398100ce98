"""Checking that an agent, its environment and its buffers fit together."""

import contextlib
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

from ..agents._base import AbstractReplayAgent
from ..agents._renumbered import Renumbered
from ..agents._wrapper import wrapper_in
from ..backend._memory import check_fits, tree_bytes
from ..buffers._base import AbstractBuffer
from ..buffers._recorded import check_stored
from ..buffers._ring import stride_of
from ..core._data import Transition, remask, unmask
from ..core._env import AbstractEnv, HasSpaces, Spaces
from ..core._info import info_read_by
from ..core._population import member, refuse_list
from ..core._rollout import example_transition
from ..core._spaces import Discrete, Space, zeros
from ..envs._foreign import unbounded_box
from ..networks._action_vectors import ActionVectors
from ..networks._actors import CategoricalActor
from ..networks._bounds import Bounds
from ..networks._composite_actor import CompositeActor
from ..networks._encoder import Encoder
from ..networks._network import QNetwork
from ..support._tracing import concrete_values, is_traced
from ..support._tree import conform, default_float, describe, first_difference, nodes_in
from ..support._types import Obs, Tree
from ._dataset import ReplayAgent
from ._environments import check_gives_info, check_num_envs, learner_in
from ._source import AbstractHostEnv


def check_replay_parts(
    run: str, agent: ReplayAgent, env: AbstractEnv | AbstractHostEnv, buffer: Tree
) -> None:
    learner = learner_in(agent, run)
    if not isinstance(learner, AbstractReplayAgent):
        raise TypeError(
            f"`agent` must be a replay agent such as `rl.DQN`, got {describe(learner)}. An "
            "agent that needs no buffer goes in an `rl.OnPolicyRun`."
        )
    refuse_list(buffer, run)
    agent.check_env(env)
    check_gives_info(agent, env)
    num_envs = agent.num_envs_in(buffer)
    check_num_envs(env, num_envs, "The buffer's `num_envs`")

    def is_buffer(node: object) -> bool:
        return isinstance(node, AbstractBuffer)

    def check(own: AbstractBuffer, example: Transition, window: int, *spaces: Space) -> None:
        _check_holds_steps(own, example)
        _check_prefilled(own, Spaces(*spaces))
        width = own.num_envs or 1
        if own.capacity < window * width:
            if width == num_envs:
                streams = "environments"
            else:
                streams = "agents, over all worlds"
            raise ValueError(
                f"A `capacity` of {own.capacity} cannot hold a window of {window} steps for "
                f"each of {width} {streams}: raise it."
            )

    buffers = jax.tree.leaves(buffer, is_leaf=is_buffer)
    stored = {name for own in buffers for name in own._ring.info_names}
    with _explaining_example():
        example = example_transition(env, agent, info=stored)
    # Where there is a dict of buffers, all of these are dicts with the same keys.
    parts = example, agent.window, env.observation_space, env.action_space
    jax.tree.map(check, buffer, *parts, is_leaf=is_buffer)
    if not is_traced(buffer):
        remedy = "build the run under `eqx.filter_jit`, which needs no copy, or lower `capacity`"
        check_fits(2 * tree_bytes(buffer), "The buffer and the run's copy", remedy)


def check_data(
    agent: ReplayAgent, env: HasSpaces | None, data: object, name: str, online: Tree = None
) -> None:
    """Checks recorded steps, the argument `name`, which may get mixed with an `online` buffer's."""
    learner = learner_in(agent, "OfflineRun")
    if not isinstance(learner, AbstractReplayAgent):
        raise TypeError(
            f"Only a replay agent, such as `rl.IQL` or `rl.DQN`, can learn from recorded steps. "
            f"Got {describe(learner)}."
        )
    if agent.needs.agents:
        raise TypeError("Recorded steps are one agent's: train it alone, and then make the team.")
    if not isinstance(data, AbstractBuffer) or not isinstance(data._ring.example, Transition):
        raise TypeError(
            f"`{name}` must be a buffer of `rl.Transition`s, got {describe(data)}. Use "
            "`rl.from_arrays(columns, env)` or `rl.from_minari(dataset)`."
        )
    data._ring.check_single()
    if missing := sorted(set(info_read_by(agent)) - set(data._ring.info_names)):
        raise ValueError(
            f"The agent reads `info[{missing[0]!r}]`, which `{name}` does not store. Build that "
            "from `rl.example_transition(env, agent)`."
        )
    example = data._ring.example
    if agent.needs.novelty and example.novelty is None:
        raise ValueError(
            f"The agent has an episodic bonus, which the steps of `{name}` were not collected "
            "with. Give its curiosity a lifelong bonus alone, such as `rl.RND`."
        )
    actions = _known_actions(learner)
    if env is None:
        nothing = jnp.zeros((), default_float()), jnp.array(False)
        action = example.action if actions is None else zeros(actions)
        wanted = Transition(example.obs, action, nothing[0], example.obs, nothing[1], nothing[1])
        _check_same_form(example, wanted, name)
        eqx.filter_eval_shape(
            lambda obs, key: agent.step(obs, agent.start(key=key), key=key), example.obs, jr.key(0)
        )
        spaces = Spaces(_known_observations(learner, example.obs), actions)
        if wrapper_in(agent, Renumbered) is not None:  # Its networks count in other numbers.
            spaces = Spaces(None, None)
    else:
        spaces = Spaces(env.observation_space, env.action_space)
        agent.check_spaces(spaces.observation_space, spaces.action_space)
        _check_same_form(
            example, example_transition(env) if online is None else online._ring.example, name
        )
    check_stored(data._ring, spaces, name)


def _check_same_form(example: Transition, wanted: Transition, name: str) -> None:
    fields = ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
    fields += ["info"] * (wanted.info is not None)
    fields += ["extras"] * (wanted.extras is not None and example.extras is not None)
    for field in fields:
        if difference := first_difference(getattr(example, field), getattr(wanted, field)):
            path, given, expected = difference
            raise ValueError(
                f"In `{name}`, each step's `{field}{path}` is {given}, but this run needs "
                f"{expected}. Build {'both buffers' if name == 'data' else 'it'} from "
                "`rl.example_transition(env)`, with the same arguments."
            )


def _known_actions(agent: AbstractReplayAgent) -> Space | None:
    """The action space that one of our networks in `agent` was built for, if any says."""
    kinds = ActionVectors | Bounds | CategoricalActor | CompositeActor | QNetwork
    for node in jax.tree.leaves(agent, is_leaf=lambda x: isinstance(x, kinds)):
        if isinstance(node, kinds):
            return node._known_actions()
    return None


def _known_observations(agent: AbstractReplayAgent, obs: Obs) -> Space | None:
    """The space that an `Encoder` in `agent` was built for, as far as that remembers it."""
    if not (encoders := nodes_in(agent, Encoder)):
        return None
    space = encoders[0]._known_space()
    fits = jax.tree.structure(zeros(space)) == jax.tree.structure(unmask(obs)[0])
    if fits:
        return remask(space, jax.tree.map(unbounded_box, obs))
    return None


@contextlib.contextmanager
def _explaining_example() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            "The buffer cannot hold this run's transitions: build it from "
            f"`rl.example_transition(env, agent)`. {error}"
        ) from error


def _check_holds_steps(buffer: AbstractBuffer, example: Transition) -> None:
    with _explaining_example():
        if (stride := stride_of(example)) != buffer._ring.stride > 1:
            raise ValueError(
                f"The agent's `stride` is {stride}, and its own {buffer._ring.stride}."
            )
        conform(example, buffer._ring.example, "transition")


def _check_prefilled(buffer: AbstractBuffer, spaces: Spaces) -> None:
    """Under `vmap`, where the values are known but traced, only discrete actions are checked."""
    sizes = concrete_values(buffer.size)
    ring = buffer._ring
    actions = spaces.action_space
    if not sizes.any():
        return
    if not is_traced(ring):
        if buffer.size.ndim:
            rings = [member(ring, i) for i in np.flatnonzero(sizes)]
        else:
            rings = [ring]
        for own in rings:
            check_stored(own, spaces, "buffer")
    elif isinstance(actions, Discrete) and not actions.start:
        stored = concrete_values(ring.items.action)
        if (wrong := stored[(stored < 0) | (stored >= actions.n)]).size:
            raise ValueError(
                f"The buffer holds the action {wrong[0]}, but the environment's are 0 to "
                f"{actions.n - 1}: renumber the recorded actions."
            )
