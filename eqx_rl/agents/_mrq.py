"""TD3 on codes that are trained only to predict the future."""

import functools
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax
from jaxtyping import Array, Float, Integer

from ..backend._random import split
from ..core._calls import call, check_single, map_batch
from ..core._data import Batch, Transition, first_steps, unmask, windows_of
from ..core._learner import Learner, LinearSchedule, Optimizer, Schedule, Target
from ..core._masks import check_mask
from ..core._policy import Decision, Memory
from ..core._spaces import Space, zeros
from ..core._weights import detach
from ..losses._critic_terms import (
    ActorSample,
    ActorTerm,
    CriticHuberLoss,
    CriticLoss,
    CriticRegression,
    CriticSample,
    CriticTarget,
    MinimumTarget,
    MixtureTarget,
    SoftPolicyLoss,
)
from ..losses._prediction import PredictionBatch, PredictionLoss, PredictionTerm
from ..losses._preference import preference_loss
from ..losses._td import Metrics, NStep, multi_n_step
from ..networks._action_vectors import refuse_without_actions
from ..networks._predictive_encoder import PredictiveEncoder
from ..networks._recall import has_memory
from ..networks._roles import BodyFunction, Critics
from ..planners._base import AbstractPlanner
from ..planners._codes import plan_on_codes
from ..planners._mpc import check_is_planner
from ..support._arguments import as_coefficient, as_count
from ..support._tree import conform, copy, describe, replace
from ..support._types import (
    Action,
    Coefficient,
    Count,
    Key,
    Network,
    Networks,
    Number,
    Obs,
    Scalar,
    Tree,
)
from ._action_noise import ActionNoise
from ._actor_critic import CriticTerms, td_terms
from ._base import AbstractReplayAgent
from ._critic_outputs import atoms_of, critic_outputs, critic_values
from ._exploration import NoiseHold, epsilon_greedy
from ._learning import (
    AbstractLearningAgent,
    AuxLoss,
    ValueMetrics,
    as_aux_loss,
    checked_loss,
    checked_term,
    chosen_term,
    setting_at,
    try_out,
    value_limit,
)

_SEARCHING_UPDATES = 4_000


@final
class MRQInfo(ValueMetrics):
    """The report on one update.

    Attributes:
        priorities: Each sample's largest absolute TD error among the critics.
        loss: The critics' weighted mean loss.
        prediction_loss: The representation's.
        actor_loss: The actor's.
        q_value: The mean value of the actions taken.
    """

    priorities: Float[Array, "*members batch"]
    loss: Float[Array, "*members"]
    prediction_loss: Float[Array, "*members"]
    actor_loss: Float[Array, "*members"]
    q_value: Float[Array, "*members"]


@final
class MRQ(AbstractReplayAgent, AbstractLearningAgent):
    """MR.Q (Fujimoto et al., 2025) with the contrastive loss of DR.Q (Lyu et al., 2026).

    The representation learns to predict the next codes, rewards and terminations. The critics learn
    n-step targets on its codes, as in `TD3`, and the actor climbs their mean. Neither trains the
    representation. Unlike in the papers, all three learn at every update, from the same batch, and
    their targets follow them by Polyak averaging.

    Its constants suit returns of about 100, so put it in `ScaledRewards` with that `max_return`.
    Noise is in units of half the range of the actions.

    Args:
        representation: A `PredictiveEncoder`.
        actor: Any module from a state's code to `representation.actions.size` outputs.
        critics: A `CriticEnsemble` on `representation.code_space` and its `actions.space`, or a
            module with the same call. They are given the code of a state and an action, and that
            action's vector.
        planner: With a `CEM`, `iCEM` or `MPPI`, the agent acts by planning on the representation's
            predictions. It learns in the same way.
        num_proposals: How many of the actor's own sequences join that planner's samples; by
            default 8.
        learning_rate: A number or a schedule. By default it falls from 0.001 to 0.0003 over 48,000
            updates, and stays.
        gamma: The discount, from 0 to 1.
        unroll_steps: How many steps ahead the representation predicts.
        n_steps: The length of the returns.
        tau: How far the target networks move towards the networks at each update.
        exploration_noise: The deviation of the noise on continuous actions; a number or a schedule.
            By default it falls from 1 to 0.2 over 10,000 updates.
        target_noise: That of the noise on such an action in a target; by default 0.2.
        noise_clip: The largest size of the latter noise; by default 0.3.
        epsilon: The chance that a discrete choice is random; a number or a schedule. By default it
            falls from 1 to 0.05 over 5,000 updates, and `waits` as in `EpsilonGreedy`.
        num_challengers: The actor learns such a choice by comparing its own with so many random
            legal ones, under `preference_loss`; by default 2.
        output_penalty: The weight of the actor's mean squared output, which keeps its tanh from
            saturating.
        contrastive_weight: As for `PredictionLoss`. At 0 the loss is MR.Q's.
        hold_noise: As for `SAC`.
        optimizer: A function from the learning rate to an optax transformation.
        max_grad_norm: If given, gradients with a larger global norm are scaled down to it.
        prediction_loss: `prediction_loss(batch)` of a `PredictionBatch`; by default
            `PredictionLoss`.
        td_target: As for `SAC`. By default it is the lowest of the target critics.
        td_loss: As for `SAC`. By default it is `CriticHuberLoss()`, or for critics with atoms
            `CriticRegression()`.
        policy_loss: As for `SAC`. Its sample's `action` is a vector of `representation.actions`.
        aux_loss: `aux_loss(networks, transitions, key)` is added to the loss. It is given the
            three networks as a tuple.

    Attributes:
        largest_reward: The largest size of a reward that it has learned from. It bounds a plan's.

    Example:
        ```python
        codes = rl.PredictiveEncoder(env.observation_space, env.action_space, key=key)
        actor = rl.MLP(codes.code_size, codes.actions.size, layer_norm=True, key=key)
        critics = rl.CriticEnsemble(codes.code_space, codes.actions.space, layer_norm=True, key=key)
        agent = rl.ScaledRewards(rl.MRQ(codes, actor, critics), max_return=100, by="largest")
        ```
    """

    target: Target
    planner: AbstractPlanner | None
    gamma: Coefficient
    action_noise: ActionNoise
    output_penalty: Coefficient
    noise_hold: NoiseHold
    prediction_loss: PredictionTerm
    td_target: CriticTarget
    td_loss: CriticLoss
    policy_loss: ActorTerm
    largest_reward: Float[Array, "*members"]
    unroll_steps: int = eqx.field(static=True)
    n_steps: int = eqx.field(static=True)
    num_proposals: int = eqx.field(static=True)
    num_challengers: int | None = eqx.field(static=True)

    updates = setting_at("learner.updates")
    tau = setting_at("target.tau")
    exploration_noise = setting_at("action_noise.exploration_noise")
    target_noise = setting_at("action_noise.target_noise")
    noise_clip = setting_at("action_noise.noise_clip")
    epsilon = setting_at("action_noise.epsilon")
    contrastive_weight = setting_at("prediction_loss.contrastive_weight")
    hold_noise = setting_at("noise_hold.hold_noise")

    def __init__(
        self,
        representation: PredictiveEncoder,
        actor: BodyFunction,
        critics: Critics,
        *,
        planner: AbstractPlanner | None = None,
        num_proposals: Count | None = None,
        learning_rate: Schedule | None = None,
        gamma: Number = 0.99,
        unroll_steps: Count = 3,
        n_steps: Count = 3,
        tau: Number = 0.01,
        exploration_noise: Schedule | None = None,
        target_noise: Number | None = None,
        noise_clip: Number | None = None,
        epsilon: Schedule | None = None,
        num_challengers: Count | None = None,
        output_penalty: Number = 1e-5,
        contrastive_weight: Number | None = None,
        hold_noise: Count = 64,
        optimizer: Optimizer = optax.adam,
        max_grad_norm: Number | None = None,
        prediction_loss: PredictionTerm | None = None,
        td_target: CriticTarget | None = None,
        td_loss: CriticLoss | None = None,
        policy_loss: ActorTerm | None = None,
        aux_loss: AuxLoss | None = None,
    ):
        networks = representation, actor, critics
        _check_networks_fit(*networks)
        if learning_rate is None:
            learning_rate = LinearSchedule(1e-3, 3e-4, 48_000)
        self.learner = Learner(
            networks, learning_rate=learning_rate, optimizer=optimizer, max_grad_norm=max_grad_norm
        )
        self.target = Target(networks, tau=tau)
        if planner is not None:
            check_is_planner(planner)
        elif num_proposals is not None:
            raise ValueError("`num_proposals` is for planning: give a `planner`, or leave it out.")
        self.planner = copy(planner)
        self.num_proposals = as_count(
            8 if num_proposals is None else num_proposals, "num_proposals"
        )
        self.gamma = as_coefficient(gamma, "gamma", high=1.0)
        self.unroll_steps = as_count(unroll_steps, "unroll_steps")
        self.n_steps = as_count(n_steps, "n_steps")
        self.output_penalty = as_coefficient(output_penalty, "output_penalty")
        self.noise_hold = NoiseHold(hold_noise)
        self.largest_reward = jnp.zeros(())
        self.aux_loss = as_aux_loss(aux_loss)
        self.action_noise = ActionNoise(
            representation.actions,
            exploration_noise=exploration_noise,
            target_noise=target_noise,
            noise_clip=noise_clip,
            epsilon=epsilon,
        )
        if representation.actions.size > representation.actions.num_floats:
            self.num_challengers = as_count(
                2 if num_challengers is None else num_challengers, "num_challengers"
            )
        else:
            refuse_without_actions("discrete", num_challengers=num_challengers)
            self.num_challengers = None
        self.prediction_loss = chosen_term(
            prediction_loss,
            "prediction_loss(batch)",
            PredictionLoss,
            contrastive_weight=contrastive_weight,
        )
        if atoms_of(critics) is None:
            usual_target = MinimumTarget
            usual_loss = CriticHuberLoss
        else:
            usual_target = functools.partial(MixtureTarget, pessimism=1.0)
            usual_loss = CriticRegression
        self.td_target = chosen_term(td_target, "td_target(sample)", usual_target)
        self.td_loss = chosen_term(td_loss, "td_loss(sample, target)", usual_loss)
        mean_value = functools.partial(SoftPolicyLoss, pessimistic_actor=False)
        self.policy_loss = chosen_term(policy_loss, "policy_loss(sample)", mean_value)

    @property
    def representation(self) -> PredictiveEncoder:
        """The encoder, as trained so far."""
        return self.networks[0]

    @property
    def latent_actor(self) -> Network:
        """The actor, which takes a code."""
        return self.networks[1]

    @property
    def latent_critics(self) -> Network:
        """The critics, which take a code and an action's vector."""
        return self.networks[2]

    @property
    def window(self) -> int:
        return max(self.unroll_steps, self.n_steps)

    def held_steps(self) -> int | Integer[Array, "..."]:
        return self.noise_hold.held_steps()

    def q_values(self, obs: Obs, action: Action) -> Float[Array, " critics"]:
        """Each critic's value of `action`."""
        check_single(self, "q_values")
        vector = self.representation.actions.encode(action)
        return self._values(call(self.representation, obs), vector)

    def _values(self, code: Array, vector: Array, key: Key | None = None) -> Array:
        joint_code = self.representation.with_action(code, vector)
        return call(self.latent_critics, joint_code, vector, key=key)

    def step(self, obs: Obs, memory: Memory, *, key: Key, explore: bool = True) -> Decision:
        check_single(self, "step")
        actions = self.representation.actions
        plan_key, noise_key = split(key)
        _, legal = unmask(obs)
        code = call(self.representation, obs)
        if self.planner is None:
            vector = actions.greedy(call(self.latent_actor, code), legal)
        elif legal is not None:
            raise ValueError(
                "The model does not predict which actions are legal, so a plan would count on "
                "illegal ones, of which it has learned nothing. With a mask, leave `planner` out."
            )
        else:
            action = plan_on_codes(
                self.planner,
                self.representation,
                self.latent_actor,
                self.latent_critics,
                code,
                gamma=self.gamma,
                largest_reward=self.largest_reward,
                num_proposals=self.num_proposals,
                key=plan_key,
            )
            vector = actions.encode(action)
        if explore:
            vector = self.action_noise.explored(actions, vector, legal, self.updates, noise_key)
        return actions.decode(vector), None, None

    def update(self, batch: Batch, *, key: Key) -> tuple["MRQ", MRQInfo]:
        """One gradient step of all three networks, and one move of their targets."""
        check_single(self, "update")
        windows, mask = windows_of(batch, self.window)
        steps = first_steps(windows)
        code_key, critic_key, actor_key, aux_key = split(key, 4)
        vectors = jax.vmap(jax.vmap(self.representation.actions.encode))(windows.action)
        encode_target = functools.partial(call, self.target.model[0])
        target_codes = jax.vmap(jax.vmap(encode_target))(windows.next_obs)
        rewards = jnp.where(mask, windows.reward, 0).astype(self.largest_reward.dtype)

        def loss(networks: Networks) -> tuple[Scalar, MRQInfo]:
            representation, actor, critics = networks

            def encode(obs: Obs, key: Key) -> Array:
                return representation(obs, key=key)

            codes = map_batch(encode, steps.obs, key=code_key)
            prediction_loss, metrics = self._prediction_loss(
                representation, batch, codes, vectors, target_codes
            )
            codes = detach(codes)
            terms = self._critic_terms(
                critics, windows, mask, codes, vectors[:, 0], target_codes, critic_key
            )
            critic_loss = jnp.mean(batch.weights * terms.losses.mean(1))
            sample_loss = functools.partial(self._actor_loss, actor)
            actor_loss = map_batch(sample_loss, steps, codes, vectors[:, 0], key=actor_key).mean()
            errors = jnp.abs(terms.errors)
            info = MRQInfo(
                priorities=errors.max(1),
                loss=critic_loss,
                prediction_loss=prediction_loss,
                actor_loss=actor_loss,
                q_value=terms.values.mean(),
                td_error=errors.mean(),
                value_limit=value_limit(rewards, self.gamma),
            )
            info = info.with_metrics(**metrics)
            info = info.with_metrics(**jax.tree.map(jnp.mean, terms.metrics))
            # Each of the three reaches the weights of one network alone.
            total = prediction_loss + critic_loss + actor_loss
            return self.with_aux_loss(total, info, networks, steps, aux_key)

        learner, info = self.descend(self.learner, loss)
        agent = replace(
            self,
            learner=learner,
            target=self.target.track(learner.model),
            largest_reward=jnp.maximum(self.largest_reward, jnp.abs(rewards).max()),
            action_noise=self.action_noise.after_update(steps),
            noise_hold=self.noise_hold.after_update(steps, self.updates < _SEARCHING_UPDATES),
        )
        return agent, info

    def _prediction_loss(
        self,
        representation: PredictiveEncoder,
        batch: Batch,
        codes: Float[Array, "batch code"],
        vectors: Float[Array, "batch window size"],
        target_codes: Float[Array, "batch window code"],
    ) -> tuple[Scalar, Metrics]:
        windows, mask = windows_of(batch, self.unroll_steps)
        predicted = jax.vmap(representation.unroll)(codes, vectors[:, : self.unroll_steps])
        predictions = PredictionBatch(
            steps=windows,
            mask=mask,
            weights=jnp.asarray(batch.weights),
            codes=predicted.code,
            reward_logits=predicted.reward_logits,
            termination_logits=predicted.termination_logit,
            target_codes=target_codes[:, : self.unroll_steps],
        )
        return checked_loss(self.prediction_loss(predictions), (), "prediction_loss")

    def _critic_terms(
        self,
        critics: Network,
        windows: Transition,
        mask: Array,
        codes: Float[Array, "batch code"],
        vectors: Float[Array, "batch size"],
        target_codes: Float[Array, "batch window code"],
        key: Key,
    ) -> CriticTerms:
        target_representation, target_actor, target_critics = self.target.model
        actions = target_representation.actions
        noise_key, critic_key, target_key = split(key, 3)

        def look_ahead(window: Transition, mask: Array, target_codes: Array, key: Key) -> Tree:
            # Beside its observation, the successor's code is found without encoding that again.
            window = replace(window, next_obs=(window.next_obs, target_codes))
            ahead = multi_n_step(window, self.gamma, mask, (self.n_steps,))[0]
            next_obs, code = ahead.next_obs
            # What follows a termination may be NaN, which a batch norm would spread to all samples.
            code = jnp.where(ahead.discount == 0, 0, code)
            vector = actions.greedy(call(target_actor, code), unmask(next_obs)[1])
            vector = self.action_noise.smoothed(actions, vector, key)
            joint_code = target_representation.with_action(code, vector)
            return replace(ahead, next_obs=next_obs), (joint_code, vector)

        def sample_terms(step: Transition, ahead: NStep, values: Array, later: Array) -> Tree:
            sample = CriticSample(
                step=step,
                reward=ahead.reward,
                discount=ahead.discount,
                next_obs=ahead.next_obs,
                values=values,
                next_target_values=later,
                next_entropy_bonus=jnp.zeros(()),
                atoms=atoms_of(self.latent_critics),
                updates=self.updates,
            )
            return td_terms(sample, self.td_target, self.td_loss)

        ahead, next_pairs = map_batch(look_ahead, windows, mask, target_codes, key=noise_key)
        pairs = jax.vmap(self.representation.with_action)(codes, vectors), vectors
        outputs = critic_outputs(
            critics, target_critics, pairs, next_pairs, key=critic_key, target_key=target_key
        )
        return jax.vmap(sample_terms)(first_steps(windows), ahead, *outputs)

    def _actor_loss(
        self, actor: Network, step: Transition, code: Array, taken: Array, key: Key
    ) -> Scalar:
        actor_key, noise_key, critic_key = split(key, 3)
        actions = self.representation.actions
        _, legal = unmask(step.obs)
        outputs = call(actor, code, key=actor_key)
        vector = actions.greedy(outputs, legal)

        def policy_loss(vector: Array) -> Scalar:
            sample = ActorSample(
                step=step,
                action=vector,
                values=self._values(code, vector, critic_key),
                log_prob=jnp.zeros(()),
                temperature=jnp.zeros(()),
                distance=jnp.mean((vector - taken) ** 2),
                updates=self.updates,
            )
            return checked_term(self.policy_loss(sample), (), "policy_loss")

        own_loss = policy_loss(vector)
        loss = own_loss + self.output_penalty * jnp.mean(outputs**2)
        if self.num_challengers is None:
            return loss

        # A choice has no gradient. That of a softmax in its place would come from mixtures of
        # actions, which the critics have never seen, and vanishes for an action that has lost once.
        def challenge(key: Key) -> Scalar:
            challenger = actions.with_choices(detach(vector), legal, _any_legal, key=key)
            gain = detach(own_loss - policy_loss(challenger), beside=outputs)
            return preference_loss(outputs @ (challenger - detach(vector)), gain)

        return loss + jax.vmap(challenge)(split(noise_key, self.num_challengers)).mean()

    def check_networks(self, observation_space: Space, action_space: Space) -> None:
        obs = zeros(observation_space)
        check_mask(obs, action_space)
        self.representation.actions.check_space(action_space)
        if self.planner is not None:
            self.planner.check_actions(action_space)
        try_out(self, obs, action_space, lambda obs: self.q_values(obs, zeros(action_space)))


def _any_legal(one_hot: Array, legal: Array, key: Key) -> Integer[Array, ""]:
    return epsilon_greedy(one_hot, 1.0, legal, key=key)


def _check_networks_fit(representation: object, actor: Network, critics: Network) -> None:
    if not isinstance(representation, PredictiveEncoder):
        raise TypeError(
            f"`representation` must be an `rl.PredictiveEncoder`, got {describe(representation)}. "
            "Give that a network of your own as its `encoder` or `body`."
        )
    if has_memory((representation, actor, critics)):
        raise TypeError(
            "MRQ keeps no memory, so it takes no `RecurrentEncoder`. If the observations hide part "
            "of the state, stack them with `rl.FrameStack`."
        )
    code = zeros(representation.code_space)
    vector = zeros(representation.actions.space)
    try:
        jax.eval_shape(lambda: conform(call(actor, code), vector, "actor(code)"))
        jax.eval_shape(lambda: critic_values(critics, code, vector, jr.key(0)))
    except (TypeError, ValueError) as error:
        error.add_note(
            f"MRQ's actor maps a code of {len(code)} numbers to {len(vector)} outputs. Build its "
            "critics on `representation.code_space` and `representation.actions.space`."
        )
        raise
