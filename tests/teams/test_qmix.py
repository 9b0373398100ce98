import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, Lock, Table, assert_close, keys, train
from ..worlds import Relay, TwoStep

replace = rl.toolkit.replace


class Weighted(rl.AbstractMixer):
    """The first agent counts as much as the world's state says."""

    def __call__(self, values, world):
        return world[0] * values[0] + values[1]


def world_step(team, **changes):
    """A batch of one step of two agents, from the observations 0 and 1 to 1 and 2."""

    def critic_obs(state):
        return {"world": jnp.full((2, 1), state)} if team.needs.central_critic else None

    step = rl.Transition(
        obs=jnp.array([0, 1]),
        action=jnp.array([1, 0]),
        reward=jnp.array([1.0, 3.0]),
        next_obs=jnp.array([1, 2]),
        terminated=jnp.array(False),
        truncated=jnp.array(False),
        critic_obs=critic_obs(2.0),
        next_critic_obs=critic_obs(10.0),
    )
    steps = jax.tree.map(lambda x: x[None, None], replace(step, **changes))
    return rl.Batch(team.experience(steps), jnp.ones((1, 1), bool), jnp.ones(1), None)


BOTH = jnp.array([True, True])
MASKED = {
    "obs": rl.Masked(jnp.array([0, 1]), jnp.ones((2, 2), bool)),
    "next_obs": rl.Masked(jnp.array([1, 2]), jnp.array([[True, True], [True, False]])),
}


# The actions taken are worth 2 and 3. The greedy ones that follow are both action 1, to which the
# target gives 20 and 40; its own best are 30 and 50.
@pytest.mark.parametrize(
    ("mixer", "settings", "changes", "value", "target"),
    [
        (rl.SumMixer(), {}, {}, 5, 2 + 0.5 * 60),
        (rl.SumMixer(), {"double": False}, {}, 5, 2 + 0.5 * 80),
        (Weighted(), {}, {}, 7, 2 + 0.5 * 240),
        (rl.SumMixer(), {}, {"terminated": jnp.array(True)}, 5, 2),
        (rl.SumMixer(), {}, {"truncated": jnp.array(True)}, 5, 2 + 0.5 * 60),
        (rl.SumMixer(), {}, MASKED, 5, 2 + 0.5 * 70),
        (rl.SumMixer(), {}, {"active": BOTH, "next_active": jnp.array([True, False])}, 5, 12),
        (rl.SumMixer(), {}, {"active": jnp.array([False, True]), "next_active": ~BOTH}, 3, 2),
    ],
)
def test_the_loss_is_that_of_the_mixed_values(mixer, settings, changes, value, target):
    agent = rl.QMIX(Table([[1, 2], [3, 4], [5, 6]]), mixer, gamma=0.5, **settings)
    agent = eqx.tree_at(lambda x: x.target_network, agent, Table([[0, 0], [30, 20], [50, 40]]))
    team = rl.SharedTeam(agent, 2)
    _, info = eqx.filter_jit(team.update)(world_step(team, **changes), key=KEY)
    assert info.q_value == value and info.loss == (target - value) ** 2 / 2


def test_a_term_of_the_loss_is_given_the_targets_value_of_the_actions_taken():
    def td_loss(sample, target):
        return sample.target_values[0] - sample.value

    agent = rl.QMIX(Table([[1, 2], [3, 4], [5, 6]]), rl.SumMixer(), td_loss=td_loss)
    agent = eqx.tree_at(lambda x: x.target_network, agent, Table([[0, 7], [30, 20], [50, 40]]))
    team = rl.SharedTeam(agent, 2)
    assert eqx.filter_jit(team.update)(world_step(team), key=KEY)[1].loss == (7 + 30) - (2 + 3)


def test_the_teams_value_never_falls_as_an_agents_rises_and_depends_on_the_world():
    mixer = rl.MonotonicMixer(rl.Box(-9, 9, (2,)), 3, key=KEY)
    values, worlds = 5 * jr.normal(KEY, (64, 3)), jr.normal(jr.key(1), (64, 2))
    slopes, by_world = jax.jit(jax.vmap(jax.grad(mixer, (0, 1))))(values, worlds)
    assert (slopes > 0).all() and (by_world != 0).all()


@pytest.mark.exhaustive
def test_qmix_finds_the_best_return_of_the_two_step_game_and_vdn_does_not(optimized):
    """As in the paper, all actions in training are random."""

    def returns(mixer):
        def make(key):
            sizes = {"hidden": (16,), "capacity": 1_000, "warmup_steps": 200}
            return rl.presets.qmix(TwoStep(), mixer=mixer, epsilon=1.0, **sizes, key=key)

        runs, _ = train(eqx.filter_jit(eqx.filter_vmap(make))(keys(2)), 16_000)
        return rl.evaluate(runs.agent, TwoStep(), episodes=1, key=KEY).mean((1, 2)).tolist()

    assert returns(None) == [8, 8] and returns(rl.SumMixer()) == [7, 7]


@pytest.mark.slow
def test_with_a_memory_each_agent_is_valued_as_it_would_be_step_by_step():
    sizes = {"hidden": (4,), "num_envs": 1, "capacity": 8, "normalize": False}
    sequences = {"sequence_length": 3, "burn_in": 1, "stride": 1, "scale_rewards": False}
    run = rl.presets.qmix(
        Relay(), mixer=rl.SumMixer(), recurrent=True, **sizes, **sequences, key=KEY
    )
    team = run.agent
    steps, _ = rl.rollout(team, Relay(), steps=4, key=KEY)
    seen = {"index": jnp.tile(jnp.arange(3), (4, 1)), "obs": steps.obs}
    values = jax.jit(jax.vmap(jax.vmap(lambda *x: team.agent.q_values(*x))))(
        seen, steps.extras.memory
    )
    taken = jnp.take_along_axis(values, steps.action[..., None], 2)[..., 0]
    items = team.experience(jax.tree.map(lambda x: x[None], steps))
    batch = rl.Batch(items, jnp.ones((1, 4), bool), jnp.ones(1), None)
    _, info = eqx.filter_jit(team.update)(batch, key=KEY)
    assert_close(info.q_value, (taken * steps.active).sum(1)[1:].mean())


def test_the_buffer_has_one_copy_of_the_state_and_for_vdn_none():
    def example(mixer):
        run = eqx.filter_eval_shape(rl.presets.qmix, Relay(), mixer=mixer, key=KEY)
        assert run.buffer.num_envs == 8
        return run.buffer._ring.example

    assert example(None).critic_obs.shape == (1,) and example(None).obs.shape == (3, 2)
    assert example(rl.SumMixer()).critic_obs is None


def test_a_second_loss_is_given_each_agents_observations():
    def aux_loss(networks, steps, key):
        return jax.vmap(jax.vmap(networks[0]))(steps.obs).mean()

    run = eqx.filter_eval_shape(rl.presets.qmix, Relay(), aux_loss=aux_loss, key=KEY)
    assert run.agent.aux_loss is not None


def test_it_is_refused_outside_a_shared_team_and_with_a_mixer_that_does_not_fit():
    with pytest.raises(ValueError, match=r"several agents share.*`rl.presets.dqn`"):
        rl.presets.qmix(Lock(), key=KEY)
    with pytest.raises(TypeError, match=r"must be an `rl.MonotonicMixer`"):
        rl.presets.qmix(Relay(), mixer="vdn", key=KEY)
    with pytest.raises(ValueError, match="built for 2 agents, but the team has 3"):
        rl.presets.qmix(Relay(), mixer=rl.MonotonicMixer(rl.Box(0, 9, (1,)), 2, key=KEY), key=KEY)
    agent = rl.QMIX(Table(np.zeros((4, 3))), rl.SumMixer())
    buffer = rl.ReplayBuffer(rl.example_transition(Lock()), 8)
    with pytest.raises(TypeError, match=r"in an `rl.SharedTeam`"):
        rl.OffPolicyRun(agent, Lock(), buffer, batch_size=2, warmup_steps=0, key=KEY)
