"""A team in one world: swimmers that must reach food through each other's wakes.

Each of five swimmers has its own network, optimiser, key and buffer. With --shared, a hundred have
one of each. The whole team is vmapped over seeds.

Prints the returns beside a random policy's, and draws the paths.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
from matplotlib.figure import Figure

import eqx_rl as rl

EPISODE = 100


class Pond(rl.AbstractEnv):
    """Swimmers of constant speed that steer left, straight on or right.

    Positions and headings are complex numbers, and the food lies at 0. Each swimmer is a source
    dipole whose flow carries the others along. It earns up to 1 a step for being near the food, and
    loses up to 1 for crowding its nearest neighbour.
    """

    num_swimmers: int = eqx.field(static=True)

    @property
    def observation_space(self):
        return rl.Box(-1, 1, (6,))

    @property
    def action_space(self):
        return rl.Discrete(3)

    def reset(self, *, key):
        radius, bearing, heading = jr.uniform(key, (3, self.num_swimmers))
        state = (2 + radius) * jnp.exp(2j * jnp.pi * bearing), jnp.exp(2j * jnp.pi * heading)
        return state, self.observe(*state)

    def step(self, state, action, *, key):
        position, heading = state
        wobble = 0.05 * jr.normal(key, (self.num_swimmers,))
        heading = heading * jnp.exp(1j * (0.4 * (1 - action) + wobble))
        offsets = position[:, None] - position[None, :]
        flow = 0.02 * offsets**2 * heading.conj()[None, :] / (abs(offsets) ** 2 + 0.02) ** 2
        position = position + 0.1 * (heading + flow.sum(1))
        crowding = jnp.exp(-((abs(self.neighbour(position)) / 0.3) ** 2))
        reward = jnp.exp(-(abs(position) ** 2) / 2) - crowding
        obs = self.observe(position, heading)
        return (position, heading), rl.Step(obs, reward, terminated=False, truncated=False)

    def neighbour(self, position):
        """The way from each swimmer to the nearest other."""
        offsets = position[None, :] - position[:, None] + 1e3 * jnp.eye(self.num_swimmers)
        return offsets[jnp.arange(self.num_swimmers), abs(offsets).argmin(1)]

    def observe(self, position, heading):
        """The direction and nearness of the food and the neighbour, as each swimmer sees them."""
        seen = jnp.stack([-position, self.neighbour(position)], axis=1) / heading[:, None]
        angle = jnp.angle(seen)
        return jnp.concatenate([jnp.cos(angle), jnp.sin(angle), jnp.exp(-abs(seen))], axis=1)


def make_run(env, num_swimmers, key):
    @eqx.filter_vmap
    def make_swimmer(key):
        network = rl.QNetwork(env.observation_space, env.action_space, hidden=(64, 64), key=key)
        buffer = rl.ReplayBuffer(rl.example_transition(env), 20_000, num_envs=8)
        return rl.DQN(network, gamma=0.95, n_steps=3), buffer

    team_key, run_key = jr.split(key)
    agents, buffers = make_swimmer(jr.split(team_key, num_swimmers))
    team = rl.Team(agents)
    return rl.OffPolicyRun(team, env, buffers, batch_size=64, warmup_steps=1_000, key=run_key)


def make_shared_run(env, num_swimmers, key):
    network_key, run_key = jr.split(key)
    network = rl.QNetwork(env.observation_space, env.action_space, key=network_key)
    team = rl.SharedTeam(rl.DQN(network, gamma=0.95, n_steps=3), num_swimmers)
    # One pond, each of whose swimmers is an environment to the buffer.
    example = rl.example_transition(env, team)
    buffer = rl.ReplayBuffer(example, 2_000 * num_swimmers, num_envs=num_swimmers)
    return rl.OffPolicyRun(team, env, buffer, batch_size=256, warmup_steps=200, key=run_key)


@eqx.filter_jit
def swim(policy, env, key):
    """The swimmers' positions through one episode."""

    def step(carry, key):
        (position, _), _ = carry.state
        return rl.rollout(policy, env, carry, steps=1, key=key, explore=False)[1], position

    reset_key, swim_key = jr.split(key)
    return rl.scan(step, rl.Carry(*env.reset(key=reset_key)), EPISODE, key=swim_key)[1]


def draw(env, policies, key, path):
    figure = Figure(figsize=(9, 4.9), layout="constrained")
    for axes, (title, policy) in zip(figure.subplots(1, 2), policies):
        paths = swim(policy, env, key)
        axes.plot(paths.real, paths.imag, marker="o", markevery=[0], linewidth=1)
        axes.plot(0, 0, "k*", markersize=12)
        axes.set(title=title, aspect="equal", xlim=(-4, 4), ylim=(-4, 4))
    figure.supxlabel("Each path starts at a dot. The star is the food.", fontsize="medium")
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", action="store_true", help="one network for all swimmers")
    parser.add_argument("--swimmers", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=2, help="how many teams to train")
    parser.add_argument("--steps", type=float, default=60_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="swimmers.png")
    if parser.parse_args().shared:
        parser.set_defaults(swimmers=100, steps=10_000)
    args = parser.parse_args()
    if min(args.swimmers, args.seeds, args.steps) < 1:
        parser.error("--swimmers, --seeds and --steps must be positive")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {args.plot.parent}")

    rl.use_disk_cache()
    rl.use_cpu_cores()
    train_key, test_key = jr.split(jr.key(args.seed))
    env = rl.TimeLimit(Pond(args.swimmers), EPISODE)
    make_one = make_shared_run if args.shared else make_run
    make = eqx.filter_jit(eqx.filter_vmap(lambda key: make_one(env, args.swimmers, key)))
    runs, _ = rl.train(make(jr.split(train_key, args.seeds)), args.steps, donate=True)

    def random(obs, key):
        return jr.randint(key, (args.swimmers,), 0, 3)

    print(f"random policy: {rl.evaluate(random, env, episodes=32, key=test_key).mean():.1f}")
    for i, returns in enumerate(rl.evaluate(runs.agent, env, episodes=32, key=test_key).mean(1)):
        each = [f"{x:.1f}" for x in returns[:10]] + ["..."] * (args.swimmers > 10)
        print(f"team {i}: {returns.mean():.1f}, by swimmer", *each)
    draw(env, [("random", random), ("trained", rl.member(runs.agent, 0))], test_key, args.plot)
    print(f"Saved {args.plot}")
