"""The presets that learn a model."""

from collections.abc import Callable
from typing import Any

import jax

from ..agents._learned_model import DynamicsEnsemble
from ..agents._mrq import MRQ
from ..agents._muzero import MuZero
from ..agents._pets import PETS
from ..backend._random import split
from ..buffers._hindsight import RewardOf
from ..core._spaces import Box, Discrete, Space
from ..networks._critics import CriticEnsemble
from ..networks._latent import LatentDynamics, Prediction, Representation
from ..networks._mlp import MLP
from ..networks._predictive_encoder import PredictiveEncoder
from ..networks._roles import EncoderFunction
from ..planners._base import AbstractPlanner
from ..planners._cem import CEM
from ..planners._icem import iCEM
from ..planners._tree_search import TreeSearch
from ..runs._environments import Env
from ..runs._off_policy import OffPolicyRun
from ..support._arguments import as_counts
from ..support._types import Activation, ComputeDtype, Count, Counts, Initializer, Key, Number
from ._task import Curious, Task, Wrap

_MRQ_RETURN = 100.0  # Steady rewards are then near 1, as in most tasks of its papers.
_MUZERO_RETURN = 100.0  # The size of the largest scaled return, which may be one reward.
_XAVIER = jax.nn.initializers.variance_scaling(2.0, "fan_avg", "uniform")


def mrq(
    env: Env,
    *,
    planner: AbstractPlanner | bool | None = None,
    hidden: Counts = (96, 96),
    code_size: Count | None = None,
    activation: Activation = jax.nn.elu,
    num_critics: Count = 2,
    num_atoms: Count | None = None,
    batch_norm: bool = False,
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = _XAVIER,
    compute_dtype: ComputeDtype = None,
    normalize: bool | str = True,
    scale_rewards: bool | str = True,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = True,
    fade: Number | None = None,
    hindsight: RewardOf | None = None,
    capacity: Count = 100_000,
    frame_axis: Count | None = None,
    spare_frames: Number | None = None,
    num_envs: Count | None = None,
    batch_size: Count = 128,
    warmup_steps: Number = 2_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    agent_index: bool = False,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[MRQ, Any, Any]:
    """MR.Q, for any observations and actions. `settings` go to `MRQ`.

    By default it steps one environment. Every network has the layers `hidden`, and the codes are as
    long as the last of those, unless `code_size` is given. So `hidden=(512, 512)` gives the papers'
    sizes. `num_atoms` and `batch_norm` make the critics XQC's. Priorities `fade` by 0.9999 a step,
    and at 1 not at all. As in the papers, the actor has ReLU whatever the `activation`, and the
    weights are Xavier's with a gain of root 2.

    With `planner=True` it acts by planning 3 steps ahead with CEM. Or give a planner of your own.
    """
    if num_atoms is not None and not scale_rewards:
        raise ValueError("The atoms need `scale_rewards`: leave it on, or pass `num_atoms=None`.")
    task = Task(env, num_envs=num_envs, usual_num_envs=1, agent_index=agent_index)
    hidden = as_counts(hidden, "hidden")
    if code_size is None:
        if not hidden:
            raise ValueError(
                "Without `hidden` layers, give the length of the codes as `code_size`."
            )
        code_size = hidden[-1]
    if planner is True:
        planner = _usual_planner(task.action_space)
    elif planner is False:
        planner = None
    elif isinstance(planner, AbstractPlanner):
        planner.check_actions(task.action_space)
    representation_key, actor_key, critic_key, run_key = split(key, 4)
    layers = {"hidden": hidden, "weight_init": weight_init, "compute_dtype": compute_dtype}
    representation = PredictiveEncoder(
        *task.spaces,
        code_size=code_size,
        encoder=encoder,
        activation=activation,
        conv_norm=conv_norm,
        **layers,
        key=representation_key,
    )
    actor = MLP(code_size, representation.actions.size, layer_norm=True, **layers, key=actor_key)
    critics = CriticEnsemble(
        representation.code_space,
        representation.actions.space,
        num_critics=num_critics,
        activation=activation,
        layer_norm=not batch_norm,
        batch_norm=batch_norm,
        weight_norm=batch_norm,
        num_atoms=num_atoms,
        max_value=None if num_atoms is None else _MRQ_RETURN,
        **layers,
        key=critic_key,
    )
    agent = MRQ(representation, actor, critics, planner=planner, **settings)
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=_MRQ_RETURN,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    priorities: dict[str, Any] = {}
    if prioritized:  # Without importance weights, as in LAP (Fujimoto et al., 2020).
        priorities = {"alpha": 0.4, "beta": 0.0, "eps": 1.0, "fade": 0.9999}
    if fade is not None:
        priorities["fade"] = fade
    buffer = task.buffer(
        agent,
        capacity,
        prioritized=prioritized,
        hindsight=hindsight,
        frame_axis=frame_axis,
        spare_frames=spare_frames,
        **priorities,
    )
    return OffPolicyRun(
        agent,
        task.env,
        buffer,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )


def _usual_planner(action_space: Space) -> CEM:
    if not isinstance(action_space, Box | Discrete):
        raise TypeError("A planner cannot sample a dict or tuple of actions: leave `planner` out.")
    return CEM(action_space, horizon=3, num_samples=56, num_elites=8, num_iterations=3, spread=0.3)


def pets(
    env: Env,
    *,
    reward: Callable[..., Number] | None = None,
    terminated: Callable[..., Number] | None = None,
    num_models: Count = 5,
    hidden: Counts = (64, 64),
    horizon: Count = 20,
    num_samples: Count = 64,
    num_elites: Count = 10,
    num_iterations: Count = 3,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = False,
    capacity: Count = 100_000,
    num_envs: Count | None = None,
    batch_size: Count = 64,
    warmup_steps: Number = 200,
    updates_per_step: Count = 4,
    update_period: Count = 1,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[PETS, Any, Any]:
    """PETS, planning with iCEM, or with CEM if the actions are discrete. `settings` go to `PETS`.

    Give `terminated` for a task that can end, and `reward` if you know it. By default it steps one
    environment.
    """
    task = Task(env, num_envs=num_envs, usual_num_envs=1)
    task.check_single_action("PETS")
    model_key, run_key = split(key)
    model = DynamicsEnsemble(
        *task.spaces,
        num_models=num_models,
        hidden=hidden,
        reward=reward,
        terminated=terminated,
        key=model_key,
    )
    kind = CEM if isinstance(task.action_space, Discrete) else iCEM
    planner = kind(
        task.action_space,
        horizon=horizon,
        num_samples=num_samples,
        num_elites=num_elites,
        num_iterations=num_iterations,
    )
    scale_rewards = None
    if curiosity:
        if reward is not None:
            raise ValueError(
                "With `reward`, PETS plans by that function alone, and no bonus would reach its "
                "plans: leave out `reward` or `curiosity`."
            )
        scale_rewards = "prize"  # Undiscounted, a return that never terminates has no largest.
    agent = PETS(model, planner, **settings)
    agent = task.wrap(agent, scale_rewards=scale_rewards, curiosity=curiosity, wrap=wrap, key=key)
    buffer = task.buffer(agent, capacity, prioritized=prioritized)
    return OffPolicyRun(
        agent,
        task.env,
        buffer,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )


def muzero(
    env: Env,
    *,
    hidden: Counts = (64, 64),
    encoder: EncoderFunction | None = None,
    conv_norm: bool = False,
    weight_init: Initializer | None = None,
    latent_size: Count = 32,
    num_bins: Count = 7,
    num_simulations: Count = 8,
    num_samples: Count = 8,
    puct: bool = False,
    value_scale: Number = 0.02,
    max_reward: Number | None = None,
    max_value: Number | None = None,
    normalize: bool | str = True,
    scale_rewards: bool | None = None,
    curiosity: Curious = False,
    wrap: Wrap | None = None,
    prioritized: bool = False,
    capacity: Count = 20_000,
    num_envs: Count | None = None,
    batch_size: Count = 128,
    warmup_steps: Number = 2_000,
    updates_per_step: Count = 1,
    update_period: Count = 1,
    key: Key,
    **settings: Any,
) -> OffPolicyRun[MuZero, Any, Any]:
    """MuZero with Gumbel search, for discrete or continuous actions. `settings` go to `MuZero`.

    `encoder`, `conv_norm` and `weight_init` are for its `Representation`. By default it steps 16
    environments, and the rewards are scaled to fit the logits. With `max_reward` or `max_value`
    they are not, and those are in their units.
    """
    scale_rewards = Task.scales_to_fit(scale_rewards, max_reward=max_reward, max_value=max_value)
    if scale_rewards:
        max_reward = _MUZERO_RETURN
        max_value = 2 * _MUZERO_RETURN
    task = Task(env, num_envs=num_envs, usual_num_envs=16)
    task.check_single_action("MuZero")
    representation_key, dynamics_key, prediction_key, run_key = split(key, 4)
    sizes: dict[str, Any] = {"latent_size": latent_size, "hidden": hidden}
    representation = Representation(
        task.observation_space,
        **sizes,
        encoder=encoder,
        conv_norm=conv_norm,
        weight_init=weight_init,
        key=representation_key,
    )
    dynamics = LatentDynamics(task.action_space, **sizes, key=dynamics_key)
    prediction = Prediction(task.action_space, **sizes, num_bins=num_bins, key=prediction_key)
    search = TreeSearch(
        task.action_space,
        num_simulations=num_simulations,
        num_samples=num_samples,
        puct=puct,
        value_scale=value_scale,
    )
    agent = MuZero(
        representation,
        dynamics,
        prediction,
        search,
        max_reward=max_reward,
        max_value=max_value,
        **settings,
    )
    agent = task.wrap(
        agent,
        normalize=normalize,
        scale_rewards=scale_rewards,
        max_return=_MUZERO_RETURN,
        curiosity=curiosity,
        wrap=wrap,
        key=key,
    )
    buffer = task.buffer(agent, capacity, prioritized=prioritized)
    return OffPolicyRun(
        agent,
        task.env,
        buffer,
        batch_size=batch_size,
        warmup_steps=warmup_steps,
        updates_per_step=updates_per_step,
        update_period=update_period,
        key=run_key,
    )
