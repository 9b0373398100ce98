"""PPO with your own torso and a second loss, trained as a population. Run it again to resume.

Actor and critic share a torso of frozen random features, batch norm and a learned layer. The torso
also learns to predict how the observation changes.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl


class Torso(eqx.Module):
    features: rl.Frozen
    norm: rl.BatchNorm
    layer: eqx.nn.Linear
    predictor: eqx.nn.Linear
    size: int = eqx.field(static=True)

    def __init__(self, obs_size, num_actions, size, *, key):
        keys = jr.split(key, 3)
        self.features = rl.Frozen(eqx.nn.Linear(obs_size, size, key=keys[0]))
        self.norm, self.size = rl.BatchNorm(size), size
        self.layer = eqx.nn.Linear(size, size, key=keys[1])
        self.predictor = eqx.nn.Linear(size + num_actions, obs_size, key=keys[2])

    def __call__(self, obs):
        return jax.nn.relu(self.layer(jax.nn.relu(self.norm(self.features(obs)))))


def prediction_loss(networks, transitions, key):
    torso = networks[0].encoder

    def error(step):
        action = jax.nn.one_hot(step.action, env.action_space.n)
        change = torso.predictor(jnp.concatenate([torso(step.obs), action]))
        return jnp.mean((step.obs + change - step.next_obs) ** 2)

    return jax.vmap(error, axis_name="batch")(transitions).mean()


@eqx.filter_vmap
def make(key):
    torso_key, actor_key, critic_key, run_key = jr.split(key, 4)
    torso = Torso(env.observation_space.shape[0], env.action_space.n, 64, key=torso_key)
    parts = {"encoder": torso, "hidden": (64,)}  # One module, given to both, is shared.
    actor = rl.CategoricalActor(env.observation_space, env.action_space, **parts, key=actor_key)
    critic = rl.ValueNetwork(env.observation_space, **parts, key=critic_key)
    agent = rl.PPO(actor, critic, aux_loss=prediction_loss)
    return rl.OnPolicyRun(agent, env, num_envs=32, horizon=32, key=run_key)


rl.use_disk_cache()
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--members", type=int, default=8)
parser.add_argument("--steps", type=float, default=100_000, help="environment steps per member")
parser.add_argument("--checkpoints", default="own_parts", help="save here, and resume from here")
args = parser.parse_args()

rl.use_cpu_cores()
env = rl.GymnaxEnv("CartPole-v1")
runs = eqx.filter_jit(make)(jr.split(jr.key(0), args.members))
runs, history = rl.train(runs, args.steps, checkpoints=rl.Checkpoints(args.checkpoints))
returns = rl.evaluate(runs.agent, env, episodes=32, key=jr.key(1)).mean(1)
for i, (score, errors) in enumerate(zip(returns, history.metrics["aux_loss"])):
    print(f"member {i}: return {score:.1f}, prediction error {errors[0]:.4f} to {errors[-1]:.4f}")
