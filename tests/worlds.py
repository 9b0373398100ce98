"""Small shared worlds and games whose best play is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import eqx_rl as rl


class Relay(rl.AbstractEnv):
    """Agent `i` makes `i + 1` of an episode's four steps, and leaves. It then sees `ghost`."""

    ghost: jax.Array = eqx.field(converter=lambda x: jnp.asarray(x, float), default=0.0)
    continuous: bool = eqx.field(static=True, default=False)
    observation_space = property(lambda self: rl.Box(-np.inf, np.inf, (2,)))

    @property
    def action_space(self):
        return rl.Box(-1, 1, ()) if self.continuous else rl.Discrete(2)

    def active_agents(self, state):
        return state <= jnp.arange(3)

    def world_state(self, state):
        return state[None]

    def observe(self, state, key):
        is_seen = state <= jnp.arange(3) + 1  # The step out of the world has a true successor.
        return jnp.where(is_seen[:, None], jr.normal(key, (3, 2)), self.ghost)

    def reset(self, *, key):
        return jnp.int32(0), self.observe(0, key)

    def step(self, state, action, *, key):
        reward = jnp.where(self.active_agents(state), action, self.ghost)
        return state + 1, rl.Step(self.observe(state + 1, key), reward, False, state == 3)


class Chase(rl.AbstractEnv):
    """A cat is paid for naming its one of three holes, and two mice for matching their numbers."""

    has_sides = True

    @property
    def observation_space(self):
        hole = rl.Masked(rl.Discrete(3), rl.Box(False, True, (4,), bool))
        return {"mice": rl.Box(-1, 1, (1,)), "cats": hole}

    @property
    def action_space(self):
        return {"mice": rl.Box(-1, 1, (1,)), "cats": rl.Discrete(4)}

    def reset(self, *, key):
        cat_key, mouse_key = jr.split(key)
        hole = rl.Masked(jr.randint(cat_key, (1,), 0, 3), jnp.arange(4)[None] < 3)
        obs = {"cats": hole, "mice": jr.uniform(mouse_key, (2, 1), minval=-0.8, maxval=0.8)}
        return obs, obs

    def step(self, state, action, *, key):
        cats = (action["cats"] == state["cats"].obs) + 9.0 * (action["cats"] == 3)
        reward = {"mice": -abs(action["mice"] - state["mice"])[:, 0], "cats": cats}
        return state, rl.Step(state, reward, True, False, {"caught": cats[0]})


class Nim(rl.AbstractEnv):
    """Take one or two of the stones; whoever takes the last wins. Multiples of three are lost.

    Taking two of one stone is illegal. It would pay 9, so a search that tries it shows.
    """

    stones: int = eqx.field(static=True, default=7)
    action_space = property(lambda self: rl.Discrete(2))

    @property
    def observation_space(self):
        return rl.Masked(rl.Discrete(self.stones + 1), rl.Box(False, True, (2,), bool))

    def observe(self, left):
        return rl.Masked(left, jnp.array([True, left != 1]))

    def reset(self, *, key):
        return jnp.int32(self.stones), self.observe(jnp.int32(self.stones))

    def step(self, state, action, *, key):
        left = state - 1 - action
        reward = jnp.where(left < 0, 9.0, left == 0)
        left = jnp.maximum(left, 0)
        return left, rl.Step(self.observe(left), reward, left == 0, False)


def best_nim(obs, key):
    return (obs.obs % 3 == 2).astype(int)


class TwoStep(rl.AbstractEnv):
    """The game of Rashid et al. (2018). The first agent picks which matrix game comes next.

    One pays 7 whatever is done. The other pays 8 if both take action 1, 1 if one does, and else 0.
    """

    observation_space = property(lambda self: rl.Discrete(3))
    action_space = property(lambda self: rl.Discrete(2))

    def reset(self, *, key):
        return jnp.int32(0), jnp.zeros(2, jnp.int32)

    def step(self, state, action, *, key):
        payoff = jnp.array([0.0, 7.0, jnp.array([0.0, 1.0, 8.0])[action.sum()]])[state]
        following = jnp.where(state == 0, 1 + action[0], state)
        return following, rl.Step(jnp.full(2, following), jnp.full(2, payoff), state > 0, False)
