"""Planning on the predictions of a `PredictiveEncoder`, with its actor and its critics."""

from typing import final

import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float

from ..backend._random import fused, split
from ..core._calls import call
from ..core._data import Step
from ..core._env import AbstractEnv
from ..core._spaces import Box
from ..losses._two_hot import from_symlog_logits
from ..networks._action_vectors import ActionVectors
from ..networks._predictive_encoder import PredictiveEncoder
from ..support._tree import describe, first_difference
from ..support._types import Action, Key, Network, Number, Scalar
from ._base import AbstractPlanner
from ._plans import CategoricalPlan
from ._score import model_score

_PROPOSAL_NOISE = 0.2  # In units of half the range of the actions.


@final
class _PredictedEnv(AbstractEnv):
    """An environment whose states are codes, and whose actions are vectors."""

    representation: PredictiveEncoder

    def __init__(self, representation: PredictiveEncoder):
        self.representation = representation

    @property
    def observation_space(self) -> Box:
        return self.representation.code_space

    @property
    def action_space(self) -> Box:
        return self.representation.actions.space

    def reset(self, *, key: Key) -> tuple[Array, Array]:
        code = jnp.zeros(self.representation.code_size)
        return code, code

    def step(self, state: Array, action: Array, *, key: Key) -> tuple[Array, Step]:
        predicted = self.representation.predict(self.representation.with_action(state, action))
        reward = from_symlog_logits(predicted.reward_logits)
        return predicted.code, Step(predicted.code, reward, predicted.termination_logit > 0, False)


def plan_on_codes(
    planner: AbstractPlanner,
    representation: PredictiveEncoder,
    actor: Network,
    critics: Network,
    code: Float[Array, " code"],
    *,
    gamma: Number,
    num_proposals: int,
    key: Key,
) -> Action:
    """The first action of a plan from `code`, for networks as `MRQ` has them.

    A sequence scores its predicted rewards up to a predicted termination, and then the critics'
    lowest value of the actor's action. The search begins at the sequence that the actor would take.
    That is also the first of the proposals, and the others are the actor's with noise.
    """
    actions = representation.actions
    _check_fits(planner, actions)
    env = _PredictedEnv(representation)
    proposal_key, plan_key = split(key)

    def terminal_value(code: Array) -> Scalar:
        vector = actions.greedy(call(actor, code))
        # A search finds the errors of a single critic, or of their mean, and would act on those.
        return call(critics, representation.with_action(code, vector), vector).min()

    def propose(is_noisy: Array, key: Key) -> Action:
        def step(code: Array, key: Key) -> tuple[Array, Action]:
            choice_key, noise_key = split(key)
            outputs = call(actor, code)
            noise = _PROPOSAL_NOISE * jr.normal(fused(noise_key), (actions.num_floats,))
            noisy = actions.perturb(actions.relaxed(outputs, None, 1.0, key=choice_key), noise)
            action = actions.decode(jnp.where(is_noisy, noisy, actions.greedy(outputs)))
            return env.step(code, actions.encode(action), key=key)[0], action

        return jax.lax.scan(step, code, split(key, planner.horizon))[1]

    score_vectors = model_score(env, code, gamma=gamma, terminal_value=terminal_value)

    def score(sequence: Array, key: Key) -> Scalar:
        return score_vectors(jax.vmap(actions.encode)(sequence), key)

    is_noisy = jnp.arange(num_proposals) > 0
    proposals = jax.vmap(propose)(is_noisy, split(proposal_key, num_proposals))
    plan, _ = planner.optimize(score, planner.init(proposals[0]), proposals=proposals, key=plan_key)
    return plan.action


def _check_fits(planner: AbstractPlanner, actions: ActionVectors) -> None:
    plan = planner.init()
    planned = jax.eval_shape(lambda: plan.action)
    wanted = jax.eval_shape(lambda: actions.decode(jnp.zeros(actions.size)))
    if first_difference(planned, wanted):
        raise ValueError(
            f"The `planner` plans {describe(planned)}, but an action is {describe(wanted)}. Build "
            "it on the task's action space, which must be one `Discrete` or one `Box` of floats."
        )
    if isinstance(plan, CategoricalPlan) and plan.probs.shape[1] != actions.size:
        raise ValueError(
            f"The `planner` chooses among {plan.probs.shape[1]} actions, but there are "
            f"{actions.size}. Build it on the task's action space."
        )
