"""What every agent promises, tried on a whole run of it."""

import functools
import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from .envs.test_wrappers import in_all
from .helpers import (
    KEY,
    Aim,
    Duet,
    Lock,
    assert_close,
    assert_same,
    differ,
    keys,
    recorded,
    slow_for,
    train,
)
from .host.test_gymnasium_edges import Narrow
from .networks.test_composite_actions import Mixer
from .worlds import Chase, Nim, Relay

REPLAY = {"capacity": 16, "num_envs": 2, "batch_size": 4, "warmup_steps": 4}
ON_POLICY = {"num_envs": 2, "horizon": 4}
OFFLINE = {"buffer": recorded(Aim()), "batch_size": 4}
RECIPE = ON_POLICY | {"num_minibatches": 2, "num_epochs": 2}
ITERATIONS = 3
PRESETS = {
    "dqn": (Lock, REPLAY),
    "rainbow": (Lock, REPLAY | {"num_atoms": 3, "prioritized": False}),
    "quantile_dqn": (Lock, REPLAY | {"num_atoms": 3, "prioritized": False}),
    "bootstrapped_dqn": (Lock, REPLAY | {"num_heads": 2}),
    "sac": (Aim, REPLAY),
    "redq": (Aim, REPLAY | {"num_critics": 3, "updates_per_step": 1, "actor_period": 2}),
    "droq": (Aim, REPLAY | {"updates_per_step": 1, "actor_period": 2}),
    "td3": (Aim, REPLAY),
    "xqc": (Aim, REPLAY | {"num_atoms": 5, "updates_per_step": 1, "actor_period": 2}),
    "crossq": (Aim, REPLAY | {"actor_period": 2}),
    "bc": (Aim, OFFLINE),
    "iql": (Aim, OFFLINE),
    "td3_bc": (Aim, OFFLINE),
    "mrq": (Aim, REPLAY | {"unroll_steps": 1, "n_steps": 1}),
    "pets": (Aim, REPLAY | {"horizon": 2, "num_samples": 10, "updates_per_step": 1}),
    "muzero": (Aim, REPLAY | {"num_simulations": 2, "unroll_steps": 1, "n_steps": 1}),
    "ppo": (Aim, ON_POLICY),
    "pqn": (Lock, ON_POLICY),
    "ppo_mujoco": (Aim, RECIPE),
    "ppo_minatar": (Lock, RECIPE),
    "pqn_minatar": (Lock, RECIPE),
    "apg": (Aim, ON_POLICY),
    "shac": (Aim, ON_POLICY),
    "mappo": (lambda: Relay(continuous=True), ON_POLICY),
    "qmix": (Relay, REPLAY),
    "alphazero": (Nim, ON_POLICY | {"num_simulations": 2}),
}
SEQUENCES = {"sequence_length": 2, "burn_in": 1, "n_steps": 1}
ATTENTION = functools.partial(rl.AttentionCell, window=3, num_heads=1, latent_size=2)
RECURRENT = {
    "recurrent ppo": ON_POLICY | {"recurrent": True},
    "recurrent pqn": ON_POLICY | {"recurrent": rl.MinGRUCell},
    "recurrent dqn": REPLAY | SEQUENCES | {"recurrent": eqx.nn.LSTMCell},
    "recurrent sac": REPLAY | SEQUENCES | {"recurrent": ATTENTION},
}


def team(learning_rate, key):
    def make(key):
        network = rl.QNetwork(rl.Discrete(2), rl.Discrete(2), hidden=(), key=key)
        return rl.PQN(network, learning_rate=learning_rate)

    agents = eqx.filter_vmap(make)(jax.random.split(key))
    return rl.OnPolicyRun(rl.Team(agents), Duet(), **ON_POLICY, key=key)


def make(name, learning_rate, key, **settings):
    if name == "team":
        return team(learning_rate, key)
    if name == "wrapped":  # With an info, a mask, and an action of several parts.
        env, preset, sizes = in_all(Mixer()), rl.presets.ppo, ON_POLICY
    elif name == "curious":
        env, preset, sizes = Aim(), rl.presets.ppo, ON_POLICY | {"curiosity": [rl.RND, rl.E3B]}
    elif name == "sides":
        env, preset, sizes = Chase(), rl.presets.ppo, ON_POLICY
    elif name in RECURRENT:
        kind = name.split()[1]
        env = Aim() if kind == "sac" else Lock()
        preset, sizes = getattr(rl.presets, kind), RECURRENT[name]
    else:
        env, preset, sizes = PRESETS[name][0](), getattr(rl.presets, name), PRESETS[name][1]
    return preset(env, hidden=(4,), **sizes, learning_rate=learning_rate, **settings, key=key)


def test_no_agent_or_preset_is_left_out():
    def is_agent(x):
        return (
            inspect.isclass(x) and issubclass(x, rl.AbstractAgent) and "Abstract" not in x.__name__
        )

    agents = [
        eqx.filter_eval_shape(make, name, 0.1, KEY).agent
        for name in [*PRESETS, "team", "sides", "curious"]
    ]
    for agent in agents:  # The list grows by what each wrapper holds.
        if isinstance(agent, rl.AbstractAgentWrapper):
            agents.append(agent.agent)
    assert set(map(type, agents)) == set(filter(is_agent, vars(rl).values()))
    assert PRESETS.keys() == dict(inspect.getmembers(rl.presets, inspect.isfunction)).keys()


# One of each kind of run: with replay, on policy, through the environment's gradients, and a team.
KINDS = "dqn", "ppo", "shac", "team"
# These presets only give another's agent other settings.
VARIANTS = {"crossq", "droq", "ppo_minatar", "ppo_mujoco", "pqn_minatar", "redq"}
WITH_SECOND_LOSS = PRESETS.keys() - VARIANTS - {"xqc"}


@pytest.mark.parametrize(
    "name",
    slow_for(
        [*PRESETS, "team", "sides", "wrapped", "curious", *RECURRENT], lambda x: x not in KINDS
    ),
)
def test_it_goes_under_jit_vmap_and_scan_stacks_donates_saves_and_traces_once(name, tmp_path):
    check_contract(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_so_it_does_with_xlas_optimizations(name, tmp_path, optimized):
    check_contract(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*KINDS, "gymnasium"])
def test_train_ends_alike_with_them_and_resumes_to_the_same_bits(name, tmp_path, request):
    def build():
        if name == "gymnasium":
            return rl.presets.sac(Narrow(), hidden=(4,), capacity=9, warmup_steps=4, key=KEY)
        return rl.stack([make(name, 1e-2, key) for key in keys(3)])

    steps = 6 * build().steps_per_iteration
    plain, _ = train(build(), steps)
    jax.clear_caches()  # They do not tell the two ways of compiling apart.
    request.getfixturevalue("optimized")
    whole, _ = train(build(), steps, donate=True)
    assert_close(whole, plain, 1e-3)
    assert differ(whole.agent, build().agent)
    half, _ = train(build(), steps // 2, checkpoints=rl.Checkpoints(tmp_path))
    if name == "gymnasium":  # A resume starts new episodes, as a move to another environment does.
        whole, _ = train(eqx.tree_at(lambda run: run.env, half, build().env), steps // 2)
    resumed, _ = train(build(), steps, checkpoints=rl.Checkpoints(tmp_path))
    assert_same(resumed.agent, whole.agent)


def check_contract(name, tmp_path):
    traces = []

    @eqx.filter_jit(donate="all")
    @eqx.filter_vmap
    def advance(run):
        traces.append(name)
        return rl.scan(lambda run, _: run.step(), run, ITERATIONS, key=KEY)

    # A second loss has its check here, at first with no weight, so as to share the compilation.
    settings = {}
    if name in WITH_SECOND_LOSS:
        settings["aux_loss"] = eqx.Partial(pull_down, jnp.zeros(()))
    first, second = (make(name, rate, key, **settings) for rate, key in zip((1e-2, 0.0), keys(2)))
    runs = rl.stack([first, second])
    assert runs.population_shape == runs.agent.population_shape == (2,)
    assert_same(rl.member(runs, 1), second)

    runs, reports = advance(runs)
    assert reports.updates[:, -1].tolist() == [1, 1]
    assert reports.metrics and all(np.isfinite(x).all() for x in reports.metrics.values())
    assert (runs.steps == ITERATIONS * runs.steps_per_iteration).all()
    # Neither member depends on its place or on the other, and each has a rate of its own.
    frozen = eqx.tree_at(rate_of, first, rate_of(second))
    others = advance(rl.stack([frozen, first]))[0]
    assert_close(rl.member(others, 1), rl.member(runs, 0))
    assert differ(without_rate(rl.member(others, 0)), without_rate(rl.member(others, 1)))

    if name in WITH_SECOND_LOSS:
        weight = lambda run: run.agent.unwrapped.aux_loss.args[0]  # noqa: E731
        pulled = eqx.tree_at(weight, first, jnp.float32(1e6))
        others, reports = advance(rl.stack([first, pulled]))
        assert_all_weights_fell(pulled, rl.member(others, 1))
        assert (reports.metrics["aux_loss"][:, -1] != 0).tolist() == [False, True]

    rl.save(tmp_path / "runs.safetensors", runs)
    loaded = rl.load(tmp_path / "runs.safetensors", eqx.filter_eval_shape(lambda x: x, runs))
    assert_same(advance(loaded), advance(runs))
    assert traces == [name]
    # Stacking copies, so only a lone run shows whether its constructor kept one array twice.
    again = make(name, 1e-2, keys(2)[0], **settings)
    assert_same(eqx.filter_jit(lambda x: x, donate="all")(first), again)


def weights_of(networks):
    """Without the bounds of a learned model's spaces."""
    networks = networks.networks if isinstance(networks, rl.DynamicsEnsemble) else networks
    return jax.tree.leaves(eqx.filter(networks, eqx.is_inexact_array))


def pull_down(weight, networks, transitions, key):
    assert transitions.reward.ndim == 1
    return weight * sum(x.sum() for x in weights_of(networks))


def assert_all_weights_fell(before, after):
    old, new = (weights_of(run.agent.unwrapped.networks) for run in (before, after))
    assert old and all((np.asarray(y) < np.asarray(x)).all() for x, y in zip(old, new, strict=True))


def rate_of(run):
    if isinstance(run.agent, rl.Teams):
        return run.agent.teams["mice"].learning_rate
    return (run.agent.agents if isinstance(run.agent, rl.Team) else run.agent).learning_rate


def without_rate(run):
    return eqx.tree_at(rate_of, run, None).agent
