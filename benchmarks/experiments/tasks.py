"""The environments of the experiments, by name."""

import dataclasses

import jax.numpy as jnp
import jax.random as jr
import numpy as np

import eqx_rl as rl

BRAX = {
    "ant": {"backend": "spring"},
    "inverted_pendulum": {"backend": "generalized"},
    "reacher": {"backend": "spring", "max_steps": 100},
}
SUITES = {
    "CartpoleBalance": (rl.PlaygroundEnv, "Playground"),
    "Game2048-v1": (rl.JumanjiEnv, "Jumanji"),
    "MPE_simple_spread_v3": (rl.JaxMARLEnv, "JaxMARL"),
    "Navix-DoorKey-5x5-v0": (rl.NavixEnv, "navix"),
    "Navix-DoorKey-6x6-v0": (rl.NavixEnv, "navix"),
    "tic_tac_toe": (rl.PgxEnv, "Pgx"),
    "connect_four": (rl.PgxEnv, "Pgx"),
}

# The entries of an observation that are no velocities.
POSITIONS = {"CartPole-v1": [0, 2], "Pendulum-v1": [0, 1]}


class CountingIllegal(rl.AbstractWrapper):
    """Reports how many of an episode's actions the mask had forbidden."""

    def reset(self, *, key):
        state, obs = self.env.reset(key=key)
        return (state, obs.legal, 0), obs

    def step(self, state, action, *, key):
        state, legal, count = state
        state, step = self.env.step(state, action, key=key)
        count += ~legal[action]
        return (state, step.obs.legal, count), dataclasses.replace(step, info={"illegal": count})


class Tally(rl.AbstractEnv):
    """Four agents each repeat a private cue, 100 times. At the end all get the percentage right.

    Only the world's state has the tally, so only a central critic can tell which steps raised it.
    """

    observation_space = property(lambda _: {"cue": rl.Discrete(4), "time": rl.Box(0, 1, (1,))})
    action_space = property(lambda _: rl.Discrete(4))

    def world_state(self, state):
        return jnp.array(state[1:])

    def observe(self, tally, steps, key):
        cue = jr.randint(key, (4,), 0, 4)
        return (cue, tally, steps), {"cue": cue, "time": jnp.full((4, 1), steps / 100)}

    def reset(self, *, key):
        return self.observe(0.0, 0, key)

    def step(self, state, action, *, key):
        tally, steps = state[1] + jnp.mean(action == state[0]), state[2] + 1
        state, obs = self.observe(tally, steps, key)
        return state, rl.Step(obs, jnp.full(4, tally * (steps == 100)), steps == 100, False)


class TwoStep(rl.AbstractEnv):
    """The game of Rashid et al. (2018). The first agent picks which matrix game comes next.

    One pays 7 whatever is done. The other pays 8 if both take action 1, 1 if one does, and else 0.
    """

    observation_space = property(lambda _: rl.Discrete(3))
    action_space = property(lambda _: rl.Discrete(2))

    def reset(self, *, key):
        return jnp.int32(0), jnp.zeros(2, jnp.int32)

    def step(self, state, action, *, key):
        payoff = jnp.array([0.0, 7.0, jnp.array([0.0, 1.0, 8.0])[action.sum()]])[state]
        following = jnp.where(state == 0, 1 + action[0], state)
        return following, rl.Step(jnp.full(2, following), jnp.full(2, payoff), state > 0, False)


def smax(scenario):
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

    return rl.JaxMARLEnv(HeuristicEnemySMAX(scenario=map_name_to_scenario(scenario)))


def make_env(task):
    if task == "The two-step game":
        return TwoStep()
    if task.startswith("navix "):
        name, _, limit = task.removeprefix("navix ").partition(", episodes of ")
        return rl.NavixEnv(name, options={"max_steps": int(limit)})
    if task.startswith("JaxMARL SMAX "):
        return smax(task.split()[-1])
    if task == "Tally":
        return Tally()
    if task.startswith("flat "):  # So that networks have no convolution.
        env = make_env(task.removeprefix("flat "))
        return rl.MapObs(env, jnp.ravel, rl.Box(0, 1, env.observation_space.low.size))
    if task.endswith(" without velocities"):
        env, kept = make_env(name := task.split()[0]), np.array(POSITIONS[name])
        space = env.observation_space
        return rl.MapObs(env, lambda obs: obs[kept], rl.Box(space.low[kept], space.high[kept]))
    if task.startswith("MemoryChain of length "):
        return rl.GymnaxEnv("MemoryChain-bsuite", params={"memory_length": int(task.split()[-1])})
    if task in SUITES:
        return SUITES[task][0](task)
    return rl.BraxEnv(task, **BRAX[task]) if task in BRAX else rl.GymnaxEnv(task)


def describe(task):
    if task.startswith("flat "):
        return f"{task.removeprefix('flat ')}, as vectors"
    if task in SUITES:
        return f"{SUITES[task][1]} {task}"
    if task not in BRAX:
        return task
    length = f", episodes of {BRAX[task]['max_steps']}" if "max_steps" in BRAX[task] else ""
    return f"brax {task}, {BRAX[task]['backend']}{length}"
