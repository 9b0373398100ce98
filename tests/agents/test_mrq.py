"""MR.Q's losses against a NumPy model that takes one step at a time, and its acting."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from scipy.special import expit, log_softmax

import eqx_rl as rl

from ..helpers import KEY, Aim, Count, Lock, assert_close, assert_same, differ, keys, train
from ..networks.test_composite_actions import Arms, Mixer, flags

OBS = rl.Masked(rl.Box(-9, 9, (2,)), {"gear": flags(3)})
ACTIONS = {"gear": rl.Discrete(3), "throttle": rl.Box(0, 4, (1,))}
GAMMA, ATOMS, WINDOW = 0.9, 7, 4
# The step at which each window terminates, is truncated, and passes the newest stored step.
ENDINGS = np.array([[9, 9, 9], [0, 9, 9], [1, 9, 9], [9, 0, 9], [2, 1, 9], [9, 9, 2], [3, 9, 9]])


def networks(key, observations=OBS, actions=ACTIONS, **critic_options):
    first, second, third = jr.split(key, 3)
    sizes = {"code_size": 4, "hidden": (5,), "num_atoms": ATOMS}
    codes = rl.PredictiveEncoder(observations, actions, **sizes, key=first)
    actor = rl.MLP(4, codes.actions.size, hidden=(), key=second)
    spaces = codes.code_space, codes.actions.space
    return codes, actor, rl.CriticEnsemble(*spaces, hidden=(3,), **critic_options, key=third)


def build(**settings):
    """An agent whose targets have other weights than its networks."""
    usual = {"gamma": GAMMA, "target_noise": 0, "output_penalty": 0.01}
    agent = rl.MRQ(*networks(KEY), **usual | settings)
    return eqx.tree_at(lambda x: x.target.model, agent, networks(jr.key(1)))


def batch_with_endings():
    rng, shape = np.random.default_rng(0), (len(ENDINGS), WINDOW)
    terminated, truncated = (np.arange(WINDOW) == ENDINGS[:, i, None] for i in (0, 1))

    def observations():
        legal = np.arange(3) != rng.integers(3, size=(*shape, 1))
        return rl.Masked(rng.normal(size=(*shape, 2)), {"gear": legal})

    obs, next_obs = observations(), observations()
    next_obs.obs[terminated] = np.nan  # Nothing may be learned from it.
    action = {"gear": rng.integers(3, size=shape), "throttle": rng.uniform(0, 4, (*shape, 1))}
    steps = rl.Transition(obs, action, 3 * rng.normal(size=shape), next_obs, terminated, truncated)
    mask = np.arange(WINDOW) < ENDINGS[:, 2, None]
    return rl.Batch(steps, mask, rng.uniform(0.2, 1, len(ENDINGS)), None)


def linear(layer, x):
    weight = np.asarray(layer.weight, float)
    return x @ (weight.T if layer.narrows else weight) + np.asarray(layer.bias)


def norm_and_elu(x):
    return elu((x - x.mean()) / np.sqrt(x.var() + 1e-5))


def elu(x):
    return np.where(x > 0, x, np.expm1(x))


class SlowModel:
    def __init__(self, networks):
        self.codes, self.actor, self.critics = jax.device_get(networks)

    def code(self, obs):
        first, last = self.codes.mlp.layers
        return norm_and_elu(linear(last, norm_and_elu(linear(first, obs))))

    def joint(self, code, vector):
        first, last = self.codes.action_mlp.layers
        inputs = np.r_[code, elu(linear(self.codes.action_layer, vector))]
        return linear(last, norm_and_elu(linear(first, inputs)))

    def outputs(self, code):
        return linear(self.actor.layers[0], code)

    def values(self, code, vector):
        values = []
        for i in range(2):
            first, last = jax.tree.map(lambda x, i=i: x[i], self.critics._critics.mlp.layers)
            hidden = np.maximum(linear(first, np.r_[self.joint(code, vector), vector]), 0)
            values.append(linear(last, hidden)[0])
        return np.array(values)


def episodes_of(batch, length):
    """For each window, its first episode's steps among the first `length`."""
    for i in range(len(ENDINGS)):
        steps = []
        for t in range(length):
            step = jax.tree.map(lambda x, i=i, t=t: x[i, t], batch.items)
            if not batch.mask[i, t]:
                break
            steps.append(step)
            if step.terminated or step.truncated:
                break
        yield steps


def vector_of(action):
    return np.r_[np.eye(3)[action["gear"]], action["throttle"] / 2 - 1]


def slow_prediction_losses(online, target, batch, length):
    totals = dict.fromkeys(["dynamics", "reward", "termination", "contrastive"], 0.0)
    pairs = [[] for _ in range(length)]
    for weight, steps in zip(batch.weights / len(ENDINGS), episodes_of(batch, length)):
        code = online.code(steps[0].obs.obs)
        for t, step in enumerate(steps):
            joint = online.joint(code, vector_of(step.action))
            code = linear(online.codes.code_head, joint)
            log_probs = log_softmax(linear(online.codes.reward_head, joint))
            symlog = np.sign(step.reward) * np.log(1 + abs(step.reward))
            totals["reward"] -= weight * np.interp(symlog, np.linspace(-10, 10, ATOMS), log_probs)
            chance = expit(linear(online.codes.termination_head, joint)[0])
            totals["termination"] -= weight * np.log(chance if step.terminated else 1 - chance)
            if not step.terminated:
                wanted = target.code(step.next_obs.obs)
                totals["dynamics"] += weight * np.mean((code - wanted) ** 2)
                pairs[t].append((weight, *(x / np.linalg.norm(x) for x in (code, wanted))))
    for position in pairs:
        for i, (weight, direction, _) in enumerate(position):
            cosines = np.array([direction @ wanted for *_, wanted in position])
            totals["contrastive"] -= weight * log_softmax(cosines / 0.1)[i]
    return totals


def slow_errors(online, target, batch, length):
    errors = []
    for steps in episodes_of(batch, length):
        wanted = sum(GAMMA**t * step.reward for t, step in enumerate(steps))
        if not steps[-1].terminated:
            successor = steps[-1].next_obs
            code = target.code(successor.obs)
            outputs = target.outputs(code)
            gear = max(np.flatnonzero(successor.legal["gear"]), key=lambda x: outputs[x])
            vector = np.r_[np.eye(3)[gear], np.tanh(outputs[3])]
            wanted += GAMMA ** len(steps) * target.values(code, vector).min()
        first = steps[0]
        errors.append(online.values(online.code(first.obs.obs), vector_of(first.action)) - wanted)
    return np.array(errors)


def slow_actor_losses(online, batch):
    """That of the actor's own action, and the mean over all legal challengers."""
    own_losses, challenges = [], []
    for (step,) in episodes_of(batch, 1):
        code = online.code(step.obs.obs)
        outputs = online.outputs(code)
        legal = np.flatnonzero(step.obs.legal["gear"])
        own = max(legal, key=lambda x: outputs[x])
        values = [online.values(code, np.r_[x, np.tanh(outputs[3])]).mean() for x in np.eye(3)]
        own_losses.append(0.01 * np.mean(outputs**2) - values[own])
        for gear in legal:
            better, worse = sorted([own, gear], key=lambda x: -values[x])
            chance = expit(outputs[better] - outputs[worse])
            challenges.append(-(values[better] - values[worse]) * np.log(chance))
    return np.mean(own_losses), np.mean(challenges)


@eqx.filter_jit
def update(agent, batch):
    return agent.update(batch, key=KEY)


@pytest.mark.parametrize(
    "unroll_steps, n_steps", [(4, 2), pytest.param(2, 3, marks=pytest.mark.slow)]
)
def test_each_loss_where_episodes_end_inside_the_window(unroll_steps, n_steps):
    agent = eqx.filter_jit(build)(
        unroll_steps=unroll_steps, n_steps=n_steps, tau=0.25, num_challengers=4096
    )
    batch = batch_with_endings()
    new, info = update(agent, batch)
    online, target = SlowModel(agent.networks), SlowModel(agent.target.model)

    parts = slow_prediction_losses(online, target, batch, unroll_steps)
    for name, loss in parts.items():
        assert info.metrics[f"{name}_loss"] == pytest.approx(loss, rel=1e-4), name
    weighted = parts.pop("dynamics") + 0.1 * sum(parts.values())
    assert info.prediction_loss == pytest.approx(weighted, rel=1e-4)

    errors = abs(slow_errors(online, target, batch, n_steps))
    assert errors.min() < 1 < errors.max()
    huber = np.where(errors < 1, errors**2 / 2, errors - 0.5)
    assert info.loss == pytest.approx(np.mean(batch.weights * huber.mean(1)), rel=1e-4)
    np.testing.assert_allclose(info.priorities, errors.max(1), rtol=1e-4)
    own_loss, challenges = slow_actor_losses(online, batch)
    assert challenges > 1e-3  # The challengers are drawn, so their mean is not exact.
    assert info.actor_loss - own_loss == pytest.approx(challenges, rel=0.03)

    assert np.isfinite(info.grad_norm)
    learned_from = batch.items.reward[:, : agent.window][batch.mask[:, : agent.window]]
    assert new.largest_reward == pytest.approx(abs(learned_from).max())
    weights = eqx.filter((agent.target.model, new.networks, new.target.model), eqx.is_inexact_array)
    assert_close(jax.tree.map(lambda old, x: 0.75 * old + 0.25 * x, *weights[:2]), weights[2])


def test_a_choice_that_has_fallen_far_behind_still_has_a_gradient():
    slope = jax.grad(rl.preference_loss)
    assert slope(-100.0, 2.0) == -2 and slope(-100.0, -2.0) == pytest.approx(0, abs=1e-9)
    # Of gains of 3 and -1, the best margin is the logarithm of their ratio.
    assert slope(np.log(3), 3.0) + slope(np.log(3), -1.0) == pytest.approx(0, abs=1e-6)


class Scaled(eqx.Module):
    term: eqx.Module
    weight: jax.Array

    def __call__(self, *args):
        loss = self.term(*args)
        return self.weight * (loss[0] if isinstance(loss, tuple) else loss)


@pytest.mark.slow
def test_each_loss_trains_its_own_network_and_no_other():
    def with_one_loss(weights):
        return build(
            prediction_loss=Scaled(rl.PredictionLoss(), weights[0]),
            policy_loss=Scaled(rl.SoftPolicyLoss(), weights[1]),
            td_loss=Scaled(rl.CriticHuberLoss(), weights[2]),
            output_penalty=0,
            optimizer=optax.sgd,
            learning_rate=1.0,
        )

    for i, weights in enumerate(jnp.eye(3)):
        agent = eqx.filter_jit(with_one_loss)(weights)
        new, _ = update(agent, batch_with_endings())
        assert list(map(differ, agent.networks, new.networks)) == [i == j for j in range(3)]


@pytest.mark.slow
def test_a_nan_after_a_termination_spoils_no_batch_norm():
    agent = rl.MRQ(*networks(KEY, batch_norm=True, num_atoms=5), n_steps=2, unroll_steps=1)
    _, info = update(agent, batch_with_endings())
    assert np.isfinite(info.grad_norm) and np.isfinite(info.priorities).all()


def test_noise_keeps_to_the_mask_and_the_bounds_and_has_its_size():
    agent = eqx.filter_jit(build)(epsilon=0.5, exploration_noise=0.05)
    obs = rl.Masked(jnp.ones(2), {"gear": jnp.array([True, False, True])})

    @eqx.filter_jit
    def act(agent, explore):
        return jax.vmap(lambda key: agent.act(obs, key=key, explore=explore))(keys(2000))

    model = SlowModel(agent.networks)
    outputs = model.outputs(model.code(np.ones(2)))
    gear, throttle = 2 * (outputs[2] > outputs[0]), 2 + 2 * np.tanh(outputs[3])
    greedy, noisy = act(agent, False), act(agent, True)
    assert set(greedy["gear"].tolist()) == {gear} and set(noisy["gear"].tolist()) == {0, 2}
    np.testing.assert_allclose(greedy["throttle"], throttle, 1e-5)
    assert np.mean(noisy["gear"] == gear) == pytest.approx(0.75, abs=0.04)
    assert noisy["throttle"].std() == pytest.approx(0.1, abs=0.01)


def test_the_noise_of_a_target_is_clipped_and_spares_the_choices():
    vectors = rl.ActionVectors(ACTIONS)
    noise = rl.ActionNoise(vectors, target_noise=1.0, noise_clip=0.25)
    smoothed = jax.vmap(lambda key: noise.smoothed(vectors, jnp.array([0, 1, 0, 0.875]), key))
    results = np.asarray(jax.jit(smoothed)(keys(100)))
    assert (results[:, :3] == [0, 1, 0]).all()
    assert (results[:, 3].min(), results[:, 3].max()) == (0.625, 1)


def test_vectors_of_a_mixed_action():
    vectors = rl.ActionVectors(Mixer().action_space)
    action = {"channel": jnp.int32(2), "rest": (jnp.array([1, 0], jnp.int8), jnp.float32(3))}
    assert vectors.encode(action).tolist() == [0, 0, 1, 0, 1, 1, 0, 0.5]
    assert_same(vectors.decode(vectors.encode(action)), action)


@pytest.mark.parametrize(
    "env, settings, message",
    [
        (Aim(), {"epsilon": 0.1}, "`epsilon` is for discrete actions"),
        (Lock(), {"target_noise": 0.1}, "`target_noise` is for continuous actions"),
        (Aim(), {"num_proposals": 2}, "give a `planner`"),
        (Aim(), {"fade": 0.9, "prioritized": False}, "`fade` is for `prioritized=True`"),
        (Aim(), {"hidden": ()}, "`code_size`"),
        (Aim(), {"planner": "cem"}, "must be a planner"),
        (Aim(), {"planner": rl.CEM(rl.Box(0, 5, (2,)), horizon=2)}, "built for other"),
        (Aim(), {"planner": rl.MPPI(rl.Box(-1, 1, (1,)), horizon=2)}, "built for other"),
        (Count(), {"planner": rl.CEM(rl.Discrete(3), horizon=2)}, "built for other"),
        (Lock(), {"planner": True}, "which actions are legal"),
        (Arms(), {"planner": True}, "A planner"),
        (Arms(), {"planner": rl.CEM(rl.Box(0, 5, (2,)), horizon=2)}, "one `Box` of floats"),
    ],
)
def test_what_cannot_take_effect_is_refused(env, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eqx.filter_eval_shape(lambda: rl.presets.mrq(env, **{"hidden": (4,)} | settings, key=KEY))


def test_networks_that_do_not_fit_are_refused():
    def check(change, message):
        with pytest.raises((TypeError, ValueError), match=message):
            eqx.filter_eval_shape(lambda: change(*networks(KEY)))

    check(lambda _, *rest: rl.MRQ(rl.MLP(2, 4, key=KEY), *rest), "`rl.PredictiveEncoder`")
    check(lambda codes, _, critics: rl.MRQ(codes, rl.MLP(4, 3, key=KEY), critics), "to 4 outputs")
    fewer = ACTIONS | {"gear": rl.Discrete(2)}
    check(lambda *all: rl.MRQ(*all).check_spaces(OBS.obs, fewer), "built for other actions")


def test_it_plans_float32_actions_in_64_bits():
    with jax.enable_x64():
        build = lambda: rl.presets.mrq(Aim(), planner=True, hidden=(4,), key=KEY).agent  # noqa: E731
        action = jax.eval_shape(lambda: build().act(jnp.ones(1), key=KEY))
        assert action.dtype == Aim().action_space.dtype


SMALL = {"hidden": (32,), "capacity": 2000, "batch_size": 32, "warmup_steps": 100, "num_envs": 2}


@pytest.mark.slow
def test_it_learns_within_a_mask_and_values_in_the_tasks_units():
    settings = SMALL | {"learning_rate": 3e-3, "epsilon": 0.3, "tau": 0.05, "unroll_steps": 1}
    run, _ = train(rl.presets.mrq(Lock(), **settings, key=KEY), 4000, donate=True)
    assert rl.evaluate(run.agent, Lock(), episodes=1, key=KEY) == 1
    assert run.buffer._ring.items.reward.max() == 1
    np.testing.assert_allclose(run.agent.q_values(Lock().observe(2), 0), 1, atol=0.1)
