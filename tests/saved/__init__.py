"""Files that every later release must open. Never rewrite or delete one.

To add a module, add its builder and run `python -m tests.saved`, which writes what is missing.
Builders spell their sizes out, since those of the presets may change.
"""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import eqx_rl as rl

FOLDER = Path(__file__).parent
OBS, PUSH, TWO = rl.Box(-1, 1, (3,)), rl.Box(-2, 2, (1,)), rl.Discrete(2)


def network(key, space=OBS, **settings):
    return rl.QNetwork(space, TWO, hidden=(3,), key=key, **settings)


def critics(key, **settings):
    return rl.CriticEnsemble(OBS, PUSH, hidden=(3,), key=key, **settings)


def sac(key):
    env = rl.TimeLimit(rl.GymnaxEnv("Pendulum-v1"), 9)
    actor = rl.GaussianActor(OBS, PUSH, hidden=(3,), key=key)
    agent = rl.Normalized(rl.SAC(actor, critics(key, dropout=0.1, layer_norm=True)), OBS)
    buffer = rl.ReplayBuffer(rl.example_transition(env), 4)
    return rl.OffPolicyRun(agent, env, buffer, batch_size=2, warmup_steps=2, key=key)


def td3(key):
    actor = rl.DeterministicActor(OBS, PUSH, hidden=(3,), activation=jax.nn.tanh, key=key)
    optimizer = lambda rate: optax.adamw(rate, weight_decay=0.01)  # noqa: E731
    return rl.TD3(actor, critics(key), optimizer=optimizer, max_grad_norm=1)


def rainbow(key):
    q_network = network(key, dueling=True, noisy=True, num_atoms=3)
    return rl.CategoricalDQN(q_network, v_min=-1, v_max=2, n_steps=3)


def bootstrapped_dqn(key):
    heads, priors = (eqx.filter_vmap(network)(keys) for keys in jr.split(key, (2, 2)))
    return rl.BootstrappedDQN(heads, priors, optimizer=optax.sgd)


def pets(key):
    model = rl.DynamicsEnsemble(OBS, PUSH, num_models=2, hidden=(3,), key=key)
    return rl.PETS(model, rl.iCEM(PUSH, horizon=2, num_samples=16, num_elites=4), num_particles=2)


def ppo(key):
    actor = rl.GaussianActor(OBS, PUSH, hidden=(3,), key=key)
    agent = rl.Normalized(rl.PPO(actor, rl.ValueNetwork(OBS, hidden=(3,), key=key)), OBS)
    return rl.OnPolicyRun(agent, rl.GymnaxEnv("Pendulum-v1"), num_envs=2, horizon=2, key=key)


def shac(key):
    actor = rl.GaussianActor(OBS, PUSH, hidden=(3,), key=key)
    return rl.SHAC(actor, rl.ValueNetwork(OBS, hidden=(3,), layer_norm=True, key=key))


def muzero(key):
    sizes = {"latent_size": 3, "hidden": (3,), "key": key}
    networks = rl.LatentDynamics(PUSH, num_atoms=3, **sizes), rl.Prediction(PUSH, **sizes)
    return rl.MuZero(rl.Representation(OBS, **sizes), *networks, rl.TreeSearch(PUSH))


def more_parts(key):
    return {
        "apg": rl.APG(rl.GaussianActor(OBS, PUSH, hidden=(), key=key)),
        "categorical": rl.CategoricalActor(OBS, TWO, hidden=(), key=key),
        "search": rl.TreeSearch(TWO, puct=True),
        "open_loop": rl.OpenLoop(jnp.ones((2, 1))),
        "brax": rl.BraxEnv("reacher", backend="spring", params={"actuator.gear": [1.0, 2.0]}),
    }


def parts(key):
    image = {"image": rl.Box(0, 255, (3, 3, 1), np.uint8), "rest": (TWO, OBS)}
    env = rl.ObserveState(rl.GymnaxEnv("DeepSea-bsuite", options={"size": 2}))
    sizes = {"horizon": 2, "num_samples": 4}
    return {
        "encoder": rl.Encoder(image, key=key),
        "team": rl.Team(eqx.filter_vmap(lambda key: rl.DQN(network(key)))(jr.split(key))),
        "mpc": rl.MPC(rl.CEM(TWO, num_elites=2, **sizes), env),
        "mppi": rl.MPPI(PUSH, **sizes),
        "equinox": eqx.nn.MLP(1, 1, 1, 1, key=key),
        "plain": [rl.Masked(OBS, TWO), jnp.ones(2, jnp.bfloat16), 7, float("inf"), "text"],
    }


def xqc(key):
    layers = {"hidden": (3,), "batch_norm": True, "weight_norm": True, "key": key}
    actor = rl.GaussianActor(OBS, PUSH, **layers)
    agent = rl.XQC(actor, rl.CriticEnsemble(OBS, PUSH, num_atoms=3, **layers))
    return rl.ScaledRewards(agent, num_envs=1)


def iql(key):
    actor = rl.GaussianActor(OBS, PUSH, hidden=(3,), key=key)
    return rl.IQL(actor, critics(key), rl.ValueNetwork(OBS, hidden=(3,), key=key))


def alphazero(key):
    return rl.AlphaZero(rl.PolicyValueNetwork(OBS, TWO, hidden=(3,), key=key), rl.TreeSearch(TWO))


def shaped_parts(key):
    """Networks with parts of one's choice, teams, wrappers, and buffers of another shape."""
    sizes, env = {"hidden": (3,), "key": key}, rl.GymnaxEnv("Pendulum-v1")
    image, both = rl.Box(0, 1, (3, 3, 1)), {"gear": TWO, "push": PUSH}
    memory = rl.RecurrentEncoder(OBS, rl.MinGRUCell, size=3, key=key)
    actor = rl.CompositeActor(OBS, both, encoder=rl.Frozen(rl.Encoder(OBS, key=key)), **sizes)
    team = rl.SharedTeam(rl.PPO(actor, rl.ValueNetwork(OBS, **sizes)), 2)
    stacked = rl.FrameStack(rl.ActionRepeat(env, 2), 2)
    goals = dict.fromkeys(["observation", "achieved_goal", "desired_goal"], OBS)
    reaching = rl.MapObs(env, lambda obs: dict.fromkeys(goals, obs), goals)
    buffer = rl.ReplayBuffer(rl.example_transition(reaching), 4)
    return {
        "cloned": rl.BC(rl.DeterministicActor(OBS, PUSH, compute_dtype=jnp.bfloat16, **sizes)),
        "recurrent": rl.DQN(network(key, encoder=memory)),
        "conv_norm": rl.Encoder(image, conv_norm=True, key=key),
        "teams": rl.Teams({"cats": team}),
        "wrappers": rl.ObservePrevious(rl.MapReward(rl.MapAction(env, jnp.sin, PUSH), jnp.sign)),
        "randomized": rl.Randomized(env, lambda env, key: env),
        "frames": rl.ReplayBuffer(rl.example_transition(stacked), 8, frame_axis=0),
        "hindsight": rl.HindsightBuffer(buffer, lambda achieved, desired: (0.0, False)),
        "search": rl.SearchPolicy(rl.TreeSearch(TWO)),
    }


BUILDERS = {
    "sac": sac,
    "td3": td3,
    "rainbow": rainbow,
    "quantile_dqn": lambda key: rl.QuantileDQN(network(key, num_atoms=2)),
    "bootstrapped_dqn": bootstrapped_dqn,
    "pets": pets,
    "parts": parts,
    "ppo": ppo,
    "pqn": lambda key: rl.PQN(network(key, layer_norm=True)),
    "shac": shac,
    "muzero": muzero,
    "more_parts": more_parts,
    # From here on, the files are in version 2 of the format.
    "xqc": xqc,
    "iql": iql,
    "alphazero": alphazero,
    "shaped_parts": shaped_parts,
}


def behaviour(tree):
    """Numbers that show whether each array came back to the place where it has its meaning."""
    agent, obs = getattr(tree, "agent", tree), jnp.array([0.3, -0.5, 0.8])
    if isinstance(agent, rl.PETS):
        return agent.model.step(obs, obs[:1], key=jr.key(0))[0]
    if isinstance(agent, rl.MuZero):
        return agent.prediction(agent.dynamics(agent.representation(obs), obs[:1])[0])[0]
    if isinstance(agent, dict) and "brax" in agent:
        return agent["categorical"].log_probs(obs) * agent["brax"].params["actuator.gear"]
    if isinstance(agent, dict) and "teams" in agent:
        return agent["teams"].teams["cats"].agent.value(obs)
    if isinstance(agent, rl.AlphaZero):
        return agent.network(obs)[0]
    if isinstance(agent, rl.TD3 | rl.SHAC | rl.Normalized | rl.XQC | rl.IQL):
        return agent.act(obs, key=jr.key(0), explore=False)
    return tree["team"].agents.gamma if isinstance(tree, dict) else agent.q_values(obs)


@eqx.filter_jit
@eqx.filter_vmap
def _dqn_runs(key, learning_rate):
    env = rl.GymnaxEnv("CartPole-v1")
    agent = rl.DQN(network(key, env.observation_space), learning_rate=learning_rate, n_steps=(1, 2))
    buffer = rl.PrioritizedReplayBuffer(rl.example_transition(env), 8, num_envs=2)
    return rl.OffPolicyRun(agent, env, buffer, batch_size=2, warmup_steps=4, key=key)


def train_dqn(steps, folder):
    """The call whose checkpoint is kept, with every column that a history can have."""
    score = lambda runs, *_: runs.agent.learning_rate  # noqa: E731
    pbt = rl.PBT(
        {"agent.learning_rate": (0, 1)},
        every_steps=4,
        factors=2,
        resample=0,
        score=score,
        key=jr.key(0),
    )
    runs = _dqn_runs(jax.vmap(jr.key)(jnp.arange(2)), jnp.array([0.125, 0.25]))
    checkpoints = rl.Checkpoints(folder, every_steps=6, keep=9)
    return rl.train(
        runs, steps, progress=False, records=1, evaluate=score, pbt=pbt, checkpoints=checkpoints
    )
