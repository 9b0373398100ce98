"""CartPole from a cold start in rejax."""

import jax.numpy as jnp
import jax.random as jr
import rejax
from common.loops import iterate, population
from common.serving import settings
from common.sizes import SOLVE
from common.solving import solve
from rejax.evaluate import evaluate


# The settings are those of `configs/gymnax/cartpole.yaml` in the repository keraJLi/rejax, where
# they differ from the defaults.
def ppo():
    peer = rejax.PPO.create(
        env=SOLVE.env,
        agent_kwargs={"activation": "tanh"},
        num_envs=5,
        num_steps=100,
        num_epochs=5,
        num_minibatches=5,
        learning_rate=7.5e-4,
        max_grad_norm=0.5,
    )

    def preferences(state, obs):
        return peer.actor.apply(state.actor_ts.params, obs, method="_action_dist").logits

    return peer, preferences, peer.iteration_size


def dqn():
    peer = rejax.DQN.create(
        env=SOLVE.env,
        agent="DuelingQNetwork",
        num_envs=10,
        buffer_size=50_000,
        fill_buffer=5_000,
        batch_size=100,
        max_grad_norm=10,
        learning_rate=1e-3,
        num_epochs=5,
        total_timesteps=100_000,
        polyak=0.98,
        exploration_fraction=0.5,
    )
    return peer, lambda state, obs: peer.agent.apply(state.q_ts.params, obs), peer.num_envs


def main(algorithm, sharded, seeds, max_steps):
    peer, preferences, steps_per_iteration = {"dqn": dqn, "ppo": ppo}[algorithm]()

    def begin(key):
        return jnp.zeros(()), peer.init_state(key)

    def train_and_score(scored):
        state = iterate(peer.train_iteration, scored[1], SOLVE.interval // steps_per_iteration)

        def greedy(obs, key):  # Its own `make_act` explores.
            return preferences(state, obs[None])[0].argmax()

        key = jr.PRNGKey(SOLVE.test_seed)
        return evaluate(greedy, key, peer.env, peer.env_params, SOLVE.episodes)[1].mean(), state

    step, leaves = population(begin, train_and_score, seeds, sharded=sharded, seed=SOLVE.train_seed)

    def advance():
        nonlocal leaves
        leaves = step(leaves)
        return leaves[0].tolist()

    solve(advance, max_steps)


if __name__ == "__main__":
    main(**settings())
