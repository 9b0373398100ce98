"""Planning on the predictions of a `PredictiveEncoder`, with its actor and its critics."""

from typing import TypeAlias, final

import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float

from ..backend._random import fused, split
from ..core._calls import call
from ..core._data import Step
from ..core._env import AbstractEnv
from ..core._spaces import Box, Space
from ..losses._two_hot import from_symlog_logits
from ..networks._predictive_encoder import PredictiveEncoder
from ..support._types import Action, Key, Network, Number, Scalar
from ._base import AbstractPlanner
from ._score import model_score

_PROPOSAL_NOISE = 0.2  # In units of half the range of the actions.


_State: TypeAlias = tuple[Float[Array, " code"], Scalar]
"""A code, and the chance that the episode has not terminated on the way there."""


@final
class _PredictedEnv(AbstractEnv):
    """An environment whose actions are vectors. It never ends, but pays by the chance to go on."""

    representation: PredictiveEncoder
    largest_reward: Number

    def __init__(self, representation: PredictiveEncoder, largest_reward: Number):
        self.representation = representation
        self.largest_reward = largest_reward

    @property
    def observation_space(self) -> Space:
        return self.representation.code_space, Box(0, 1, ())

    @property
    def action_space(self) -> Box:
        return self.representation.actions.space

    def reset(self, *, key: Key) -> tuple[_State, _State]:
        state = jnp.zeros(self.representation.code_size), jnp.ones(())
        return state, state

    def step(self, state: _State, action: Array, *, key: Key) -> tuple[_State, Step]:
        code, survival = state
        predicted = self.representation.predict(self.representation.with_action(code, action))
        reward = survival * from_symlog_logits(predicted.reward_logits, self.largest_reward)
        state = predicted.code, survival * jax.nn.sigmoid(-predicted.termination_logit)
        return state, Step(state, reward, False, False)


def plan_on_codes(
    planner: AbstractPlanner,
    representation: PredictiveEncoder,
    actor: Network,
    critics: Network,
    code: Float[Array, " code"],
    *,
    gamma: Number,
    largest_reward: Number,
    num_proposals: int,
    key: Key,
) -> Action:
    """The first action of a plan from `code`, for networks as `MRQ` has them.

    A sequence scores its expected rewards, and then the critics' lowest value of the actor's
    action, each times the chance of getting there. The search begins at the sequence that the actor
    would take. That is also the first of the proposals, and the others are the actor's with noise.
    `largest_reward` is as for `from_symlog_logits`.
    """
    actions = representation.actions
    env = _PredictedEnv(representation, largest_reward)
    start = code, jnp.ones((), code.dtype)
    proposal_key, plan_key = split(key)

    def terminal_value(state: _State) -> Scalar:
        code, survival = state
        vector = actions.greedy(call(actor, code))
        # A search finds the errors of a single critic, or of their mean, and would act on those.
        return survival * call(critics, representation.with_action(code, vector), vector).min()

    def propose(is_noisy: Array, key: Key) -> Action:
        def step(state: _State, key: Key) -> tuple[_State, Action]:
            code, _ = state
            choice_key, noise_key = split(key)
            outputs = call(actor, code)
            noise = _PROPOSAL_NOISE * jr.normal(fused(noise_key), (actions.num_floats,))
            noisy = actions.perturb(actions.sample(outputs, key=choice_key), noise)
            action = actions.decode(jnp.where(is_noisy, noisy, actions.greedy(outputs)))
            return env.step(state, actions.encode(action), key=key)[0], action

        return jax.lax.scan(step, start, split(key, planner.horizon))[1]

    score_vectors = model_score(env, start, gamma=gamma, terminal_value=terminal_value)

    def score(sequence: Array, key: Key) -> Scalar:
        return score_vectors(jax.vmap(actions.encode)(sequence), key)

    is_noisy = jnp.arange(num_proposals) > 0
    proposals = jax.vmap(propose)(is_noisy, split(proposal_key, num_proposals))
    plan, _ = planner.optimize(score, planner.init(proposals[0]), proposals=proposals, key=plan_key)
    return plan.action
