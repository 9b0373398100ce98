"""An agent of your own for a team: an actor-critic whose critic sees the whole world.

Three agents each see a colour, and the team is paid for all that name their own. An agent's reward
so depends on what it cannot see, which a central critic can take into account.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import eqx_rl as rl


class Colours(rl.AbstractEnv):
    """Naming colour `c` pays `c + 1`."""

    observation_space = property(lambda self: rl.Discrete(4))
    action_space = property(lambda self: rl.Discrete(4))

    def reset(self, *, key):
        colours = jr.randint(key, (3,), 0, 4)
        return colours, colours

    def step(self, colours, action, *, key):
        reward = jnp.where(action == colours, colours + 1.0, 0).mean()
        return colours, rl.Step(colours, jnp.full(3, reward), True, False)


class Report(rl.UpdateMetrics):
    value_loss: jax.Array


class CentralA2C(rl.AbstractOnPolicyAgent):
    learner: rl.Learner
    epochs: rl.Epochs
    needs = rl.Needs(central_critic=True)

    def __init__(self, actor, critic, *, learning_rate=1e-2):
        self.learner = rl.Learner((actor, critic), learning_rate=learning_rate)
        self.epochs = rl.Epochs(num_epochs=1, num_minibatches=2)

    @property
    def population_shape(self):
        return self.learner.updates.shape

    def step(self, obs, memory, *, key, explore=True):
        actor, _ = self.learner.model
        if not explore:
            return actor(obs), None, None
        action, _, _ = actor.propose(obs, key=key)
        return action, None, None

    def update(self, steps, *, key):
        _, critic = self.learner.model
        value = jax.vmap(jax.vmap(critic))
        values = value(steps.critic_obs)
        rollout = rl.ValuedRollout(steps, values, value(steps.next_critic_obs), jnp.array(0.99))
        returns = rl.LambdaReturns(0.95)(rollout)
        samples = steps, returns, returns - values
        learner, report = self.epochs.train(rl.Learner.step, self.learner, loss, samples, key=key)
        return eqx.tree_at(lambda agent: agent.learner, self, learner), report


def loss(networks, minibatch, key):
    actor, critic = networks
    steps, returns, advantages = minibatch
    log_probs, entropies = jax.vmap(actor.assess)(steps.obs, steps.action)
    value_loss = jnp.mean((jax.vmap(critic)(steps.critic_obs) - returns) ** 2)
    return value_loss - jnp.mean(log_probs * advantages + 0.05 * entropies), Report(value_loss)


@eqx.filter_jit
@eqx.filter_vmap
def make_runs(key):
    actor_key, critic_key, run_key = jr.split(key, 3)
    env = Colours()
    actor = rl.CategoricalActor(env.observation_space, env.action_space, key=actor_key)
    critic = rl.ValueNetwork(rl.critic_space(env), key=critic_key)
    team = rl.SharedTeam(CentralA2C(actor, critic), 3)
    return rl.OnPolicyRun(team, env, num_envs=32, horizon=4, key=run_key)


if __name__ == "__main__":
    rl.use_disk_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=4)
    parser.add_argument("--steps", type=float, default=20_000, help="environment steps per member")
    args = parser.parse_args()

    rl.use_cpu_cores()
    runs, _ = rl.train(make_runs(jr.split(jr.key(0), args.members)), args.steps, donate=True)
    returns = rl.evaluate(runs.agent, Colours(), episodes=256, key=jr.key(1))
    for i, score in enumerate(returns.mean((1, 2))):  # The best is 2.5, and chance gets 0.6.
        print(f"member {i}: return {score:.2f}")
