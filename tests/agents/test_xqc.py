import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from scipy import special

import eqx_rl as rl
from eqx_rl.networks._critics import values_of

from ..helpers import KEY, Aim, Table, batch_of, differ, keys, train, window

BOX = rl.Box(-1, 1, (1,))
FIXED = {"learn_temperature": False, "temperature": 0.25, "gamma": 0.5, "optimizer": optax.sgd}
FIXED |= {"learning_rate": 1.0, "pessimism": 1}


class Steady(eqx.Module):
    """An actor that always gives 0, with a log-density of -2."""

    def __call__(self, obs):
        return jnp.zeros(1)

    def sample(self, obs, *, key):
        return jnp.zeros(1), jnp.float32(-2)


class Distributions(eqx.Module):
    logits: Table
    atoms = property(lambda self: jnp.array([-2.0, 0.0, 2.0]))

    def outputs(self, obs, action):
        return self.logits(obs)

    def __call__(self, obs, action):
        return jax.nn.softmax(self.logits(obs)) @ self.atoms


class Scalars(eqx.Module):
    """Critics that show only the means of their distributions."""

    critics: Distributions

    def __call__(self, obs, action):
        return self.critics(obs, action)


def tabled(probs):
    return Distributions(Table(np.log(probs)))


@pytest.mark.parametrize(
    ("ends", "target"),
    [
        # The second target is the lower. Its atoms go to 0.25 + (z + 0.5) / 2: -0.5, 0.5 and 1.5.
        ({}, [0.125, 0.375 + 0.1875 + 0.0625, 0.0625 + 0.1875]),
        ({"truncated": [0]}, [0.125, 0.625, 0.25]),
        ({"terminated": [0]}, [0, 0.875, 0.125]),
    ],
)
def test_both_critics_learn_the_distribution_of_the_lower_target(ends, target):
    now = np.array([[0.2, 0.3, 0.5], [0.6, 0.2, 0.2]])
    agent = rl.XQC(Steady(), tabled([now, [[0.8, 0.1, 0.1]] * 2]), **FIXED)
    later = [[0.1, 0.1, 0.8], [0.5, 0.25, 0.25]]
    agent = eqx.tree_at(lambda x: x.target_critics, agent, tabled([now, later]))
    batch = batch_of(window([0.25], action=[0.0], **ends), weights=[3.0])
    new, info = agent.update_critics(batch, key=KEY)
    assert info.loss == pytest.approx(3 * special.rel_entr(target, now).sum(1).mean(), 1e-5)
    change = new.critics.logits.values - agent.critics.logits.values
    np.testing.assert_allclose(change, [3 * (target - now) / 2, np.zeros((2, 3))], atol=1e-6)
    errors = np.array([0.6, -0.8]) - 0.25  # The lower mean, -0.5, cancels the entropy's bonus.
    np.testing.assert_allclose(info.priorities, [np.abs(errors).mean()], 1e-5)


def test_pessimism_weighs_the_lowest_target_against_the_mean_of_all():
    now, later = [[0.2, 0.3, 0.5]] * 3, [[0.1, 0.1, 0.8], [0.7, 0.2, 0.1], [0.1, 0.6, 0.3]]
    # These move no atom, so the target is the mixture itself.
    settings = FIXED | {"gamma": 1.0, "temperature": 0.0}
    batch = batch_of(window([0.0], action=[0.0]))

    def report(pessimism, critics):
        agent = rl.XQC(Steady(), critics, **settings | {"pessimism": pessimism})
        return agent.update_critics(batch, key=KEY)[1]

    each, pessimisms = eqx.filter_vmap(report, in_axes=(0, None)), jnp.array([0, 0.4, 1])
    targets = [[0.3, 0.3, 0.4], [0.46, 0.26, 0.28], [0.7, 0.2, 0.1]]
    errors = 0.6 - np.array([0.2, -0.36, -1.2])
    info = each(pessimisms, tabled([now, later]))
    np.testing.assert_allclose(info.loss, special.rel_entr(targets, now[0]).sum(1), 1e-4)
    np.testing.assert_allclose(info.priorities[:, 0], errors, 1e-5)
    info = each(pessimisms, Scalars(tabled([now, later])))
    np.testing.assert_allclose(info.loss, errors**2 / 2, 1e-5)


@pytest.mark.parametrize("pessimism", [-0.1, 1.1])
def test_a_pessimism_that_is_no_weight_is_refused(pessimism):
    with pytest.raises(ValueError, match="pessimism"):
        rl.presets.xqc(Aim(), pessimism=pessimism, key=KEY)


class Standardized(eqx.Module):
    """One critic, whose value is the normalised observation."""

    norm: rl.BatchNorm

    def __call__(self, obs, action):
        return self.norm(obs)


@pytest.mark.parametrize("tau", [None, 0.005])
@pytest.mark.parametrize("n_steps", [(1,), (1, 2)])
def test_observations_and_their_successors_share_one_batchs_statistics(tau, n_steps):
    paths = np.array([[0.0, 4, 5], [1, 9, 2], [2, 7, 7]])
    windows = [window([1, 1], obs=x[:1], action=[0.0], next_obs=x[1:, None]) for x in paths]
    agent = rl.XQC(Steady(), Standardized(rl.BatchNorm(1)), tau=tau, n_steps=n_steps, **FIXED)
    agent, info = agent.update_critics(batch_of(*windows), key=KEY)
    seen = paths[:, : 1 + len(n_steps)]
    values = (seen - seen.mean()) / np.sqrt(seen.var() + 1e-3)
    errors = [values[:, 0] - (2 - 2 * 0.5**n) - 0.5**n * (values[:, n] + 0.5) for n in n_steps]
    assert info.loss == pytest.approx((np.square(errors) / 2).sum(0).mean(), 1e-5)
    np.testing.assert_allclose(info.priorities, np.abs(errors).mean(0), 1e-5)
    np.testing.assert_allclose(agent.critics.norm.statistics.mean, [seen.mean()], 1e-6)
    assert (agent.target_critics is agent.critics) == (tau is None)


def test_the_value_of_a_critic_with_atoms_is_its_mean_and_its_support_is_never_trained():
    def make(limit):
        critics = rl.CriticEnsemble(BOX, BOX, hidden=(4,), num_atoms=3, max_value=limit, key=KEY)
        return rl.SAC(
            rl.GaussianActor(BOX, BOX, hidden=(), key=KEY), critics, optimizer=optax.adamw
        )

    agents, x = eqx.filter_vmap(make)(jnp.array([1.0, 8.0])), jnp.ones(1)
    assert agents.critics.atoms.tolist() == [[-1, 0, 1], [-8, 0, 8]]
    critics = (agent := rl.member(agents, 1)).critics
    expected = special.softmax(np.asarray(critics.outputs(x, x)), 1) @ [-8, 0, 8]
    np.testing.assert_allclose(critics(x, x), expected, 1e-5)
    agent, _ = agent.update(batch_of(window([5], obs=x, action=x, next_obs=x[None])), key=KEY)
    assert differ(agent.critics, critics)
    assert agent.critics.max_value == agent.target_critics.max_value == 8


def test_hidden_gives_the_papers_networks():
    run = eqx.filter_eval_shape(rl.presets.xqc, Aim(), hidden=(512,) * 4, key=KEY)
    actor, critics = run.agent.actor.mlp, run.agent.critics._critics.mlp
    assert [norm.size for norm in actor._norms] == [256] * 4
    assert [norm.size for norm in critics._norms] == [512] * 4
    assert critics.layers[-1].bias.shape == (2, 101)
    assert rl.presets.xqc(Aim(), capacity=9, key=KEY).agent.target_entropy == -0.5
    with pytest.raises(ValueError, match="atoms need `scale_rewards`"):
        rl.presets.xqc(Aim(), scale_rewards=False, key=KEY)


class Far(rl.AbstractEnv):
    """`Aim` in a dict, with a target that is shown near 100, perhaps mirrored, and huge rewards."""

    action_space = property(lambda self: {"guess": rl.Box(0, 5, (1,))})

    @property
    def observation_space(self):
        return {"target": rl.Box(100, 101, (1,)), "mirrored": rl.Discrete(2)}

    def reset(self, *, key):
        target_key, mirror_key = jr.split(key)
        target, mirrored = Aim().reset(key=target_key)[0], jr.randint(mirror_key, (), 0, 2)
        shown = 100 + jnp.where(mirrored, 4 - target, target) / 4
        return target, {"target": shown, "mirrored": mirrored}

    def step(self, state, action, *, key):
        obs = self.reset(key=key)[1]
        return state, rl.Step(obs, -1e3 * abs(action["guess"] - state)[0], True, False)


@pytest.mark.slow
def test_a_population_learns_from_unscaled_dicts_with_priorities(optimized):
    sizes = {"hidden": (32, 32), "batch_size": 32, "warmup_steps": 200, "capacity": 4_000}
    sizes |= {"num_envs": 2, "updates_per_step": 1, "actor_period": 1}
    sizes |= {"learning_rate": rl.LinearSchedule(3e-3, 1e-4, 1_900)}  # It ends with the run.
    make = eqx.filter_vmap(lambda key: rl.presets.xqc(Far(), **sizes, prioritized=True, key=key))
    runs, _ = train(eqx.filter_jit(make)(keys(4)), 4_000, donate=True)
    # The best constant action gets -500.
    assert rl.evaluate(runs.agent, Far(), episodes=64, key=KEY).mean(1).min() > -100


def test_the_mean_of_a_distribution_has_the_derivatives_of_the_plain_formula():
    logits, atoms = jr.normal(KEY, (2, 5)), jnp.linspace(-2, 3, 5)
    ours = lambda x, z: values_of(x, z)[1] ** 2  # noqa: E731
    plain = lambda x, z: (jax.nn.softmax(x[1]) @ z) ** 2  # noqa: E731
    for derivative in (jax.grad, jax.hessian):
        found, expected = (jax.jit(derivative(f, (0, 1)))(logits, atoms) for f in (ours, plain))
        for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(x, y, atol=1e-5)
