"""Planning on a `PredictiveEncoder` whose weights are set by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, slow_for

LINE, SIDES = rl.Box(0, 4, (1,)), rl.Discrete(2)
CODE = jnp.zeros(2)


def walker(space, *, cost=0.0, cliff=99.0):
    """A code is a place and the last move, which is from -1 to 1. Moving right has a `cost`."""

    def move(inputs):
        step = inputs[2] - 2
        return jnp.array([inputs[0] + step, step])

    def reward_logits(joint):
        chance = cost * (joint[1] + 1) / np.expm1(10)  # Of the lowest of three atoms.
        return jnp.log(jnp.array([chance, 1 - chance, 0]))

    def read_move(vector):  # It is positive, so that the ELU after it changes nothing.
        return 2 + (vector if space is LINE else vector[1:] - vector[:1])

    names = "action_layer", "action_mlp", "code_head", "reward_head", "termination_head"
    parts = read_move, move, lambda joint: joint, reward_logits, lambda x: 100 * (x[:1] - cliff)
    codes = rl.PredictiveEncoder(LINE, space, code_size=2, hidden=(), key=KEY)
    return eqx.tree_at(lambda x: [getattr(x, name) for name in names], codes, parts)


def first_action(planner, codes, critics, outputs):
    settings = {"gamma": 0.9, "largest_reward": 1, "num_proposals": 2, "key": KEY}

    def actor(code):
        return jnp.array(outputs)

    return jax.jit(
        lambda: rl.toolkit.plan_on_codes(planner, codes, actor, critics, CODE, **settings)
    )()


PLANNERS = {
    "CEM": rl.CEM(LINE, horizon=1, num_samples=64, num_elites=8),
    "iCEM": rl.iCEM(LINE, horizon=1, num_iterations=5),
    "MPPI": rl.MPPI(LINE, horizon=1, temperature=1e-3),
}


@pytest.mark.parametrize("name", slow_for(PLANNERS, lambda name: name != "CEM"))
def test_it_trades_the_reward_against_the_lower_critic(name):
    def critics(joint, vector):
        lower = -((joint[0] - 0.75) ** 2)
        return jnp.array([lower, 50 - 40 * joint[0]])

    # The actor stands still, so a move m scores -0.45 (m + 1) - 0.9 (m - 0.75)^2, at most at 0.5.
    action = first_action(PLANNERS[name], walker(LINE, cost=0.45), critics, [0.0])
    np.testing.assert_allclose(action, [3], atol=0.1)


def test_a_discrete_plan_overrules_an_actor_that_walks_off_a_cliff():
    planner = rl.CEM(SIDES, horizon=3, num_samples=32, num_elites=4, num_iterations=2)

    def critics(joint, vector):
        return 10 + joint[:1]

    assert first_action(planner, walker(SIDES), critics, [0.0, 9.0]) == 1
    assert first_action(planner, walker(SIDES, cliff=0.5), critics, [0.0, 9.0]) == 0


def test_a_predicted_reward_is_a_mean_which_stray_atoms_cannot_swamp():
    atoms = np.linspace(-10, 10, 65)
    even_chance = (rl.two_hot(np.log1p(100), atoms) + rl.two_hot(0, atoms)) / 2
    decoded = rl.toolkit.from_symlog_logits(jnp.log(even_chance), 100)
    np.testing.assert_allclose(decoded, 50, rtol=0.015)
    stray = rl.two_hot(np.log1p(1), atoms).at[-1].set(1e-3)
    np.testing.assert_allclose(rl.toolkit.from_symlog_logits(jnp.log(stray), 1), 1, rtol=0.03)
