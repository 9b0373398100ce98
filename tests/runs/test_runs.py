import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.backend._kernels import tracing_for
from eqx_rl.backend._layout import Layout
from eqx_rl.runs._chunk import advance
from eqx_rl.runs._totals import Totals

from ..helpers import KEY, Count, assert_close, assert_same, differ, dqn_run, keys, train, window


def counting_run(agent=None, num_envs=2, **settings):
    env = Count(3)
    agent = agent or rl.DQN(eqx.nn.MLP(1, 2, 4, 1, key=KEY), epsilon=0, learning_rate=0)
    buffer = rl.ReplayBuffer(rl.example_transition(env, agent), 1000, num_envs=num_envs)
    return rl.OffPolicyRun(agent, env, buffer, batch_size=4, key=KEY, **settings)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_updates_come_in_the_ratio_asked_once_warm(num_envs):
    stride = 5 * (num_envs or 1)
    run = counting_run(
        num_envs=num_envs, warmup_steps=3 * stride, update_period=5, updates_per_step=4
    )
    run, history = train(run, 6 * stride)
    assert run.steps == run.buffer.size == 6 * stride and run.agent.updates == 4 * 4
    assert np.isnan(history.metrics["loss"]).tolist() == [True, True, False, False, False, False]


def test_warm_up_acts_at_random_and_then_the_agent_takes_over():
    run, _ = train(counting_run(warmup_steps=400), 800)
    actions = run.buffer._ring.items.action
    assert 0.4 < actions[:400].mean() < 0.6
    greedy = jax.vmap(lambda obs: run.agent.act(obs, key=KEY))(run.buffer._ring.items.obs)
    assert (actions[400:800] == greedy[400:800]).all()


class Watcher(rl.AbstractReplayAgent):
    """Counts the steps that it is shown, and tells the host of each update that really runs."""

    seen: jax.Array
    log: list = eqx.field(static=True)
    window = 1

    @property
    def population_shape(self):
        return self.seen.shape

    def step(self, obs, memory, *, key, explore=True):
        return 0, None, None

    def observe(self, transitions):
        return eqx.tree_at(lambda a: a.seen, self, self.seen + len(transitions.reward))

    def update(self, batch, *, key):
        jax.debug.callback(lambda: self.log.append(1))
        return self, Priorities(batch.weights)


class Priorities(eqx.Module):
    priorities: jax.Array


def test_a_population_really_skips_the_updates_of_its_warm_up():
    class Log(list):
        __hash__ = object.__hash__

    log = Log()
    runs = rl.stack([counting_run(Watcher(jnp.int32(0), log), warmup_steps=20)] * 3)
    steps = jax.jit(
        lambda runs, n: jax.lax.fori_loop(
            0, n, lambda _, r: jax.vmap(lambda r: r.step()[0])(r), runs
        )
    )
    runs = jax.block_until_ready(steps(runs, 9))
    assert not log and runs.agent.seen.tolist() == [18] * 3
    jax.block_until_ready(steps(runs, 1))
    jax.effects_barrier()
    assert log


def test_stepping_by_hand_is_what_train_does():
    run = dqn_run(KEY)
    by_hand, _ = jax.jit(lambda run: rl.scan(lambda run, _: run.step(), run, 10, key=KEY))(run)
    trained, _ = train(run, 40)
    assert_close((by_hand.agent, by_hand.buffer), (trained.agent, trained.buffer))
    assert differ(trained.agent.q_network, run.agent.q_network)
    assert len(np.unique(trained.buffer.sample(50, key=KEY).weights)) > 1
    assert train(by_hand, 8)[0].steps == 48


def test_both_kinds_of_key_give_the_same_run():
    assert_same(dqn_run(jr.PRNGKey(5)), dqn_run(jr.key(5)))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_training_chunk_lowers_for_accelerators_without_a_callback(platform):
    runs, layout = eqx.filter_vmap(dqn_run)(keys(2)), Layout((2,), tuple(jax.devices()[:1]))
    report = jax.vmap(lambda run: run.step()[1])
    totals = Totals.zeros((2, 1), jax.eval_shape(report, runs)).array
    leaves, structure = jax.tree.flatten((runs, totals))

    def chunk(leaves, counts):
        with tracing_for(platform):
            results = advance([], *structure.unflatten(leaves), counts, layout, layout.share, True)
        return jax.tree.leaves(results)

    text = jax.export.export(jax.jit(chunk), platforms=[platform])(
        leaves, jnp.ones(1, jnp.int32)
    ).mlir_module()
    assert "stablehlo.while" in text and "dot_general" in text
    assert not any(
        call in text for call in ("python_cpu", "python_gpu", "stablehlo.send", "outfeed")
    )
    assert "stablehlo.custom_call" not in text


@pytest.mark.slow
def test_a_chunk_needs_no_scratch_memory_that_grows_with_the_buffer():
    runs = jax.eval_shape(jax.vmap(lambda key: dqn_run(key, capacity=2**22)), keys(2))
    steps = jax.vmap(lambda run: rl.scan(lambda run, _: run.step(), run, 3, key=KEY))
    compiled = jax.jit(steps, donate_argnums=0).lower(runs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**18


def test_parts_that_do_not_fit_are_named(without_type_checks):
    run, other = counting_run(warmup_steps=0), rl.GymnaxEnv("CartPole-v1")
    good = {"agent": run.agent, "env": run.env, "buffer": run.buffer}
    good |= {"batch_size": 4, "warmup_steps": 0, "key": KEY}
    for change, message in [
        ({"agent": [run.agent] * 2}, r"rl\.stack"),
        ({"agent": rl.stack([run.agent] * 2)}, "filter_vmap"),
        ({"agent": run.agent.q_network}, "replay agent"),
        ({"buffer": rl.ReplayBuffer(rl.example_transition(other), 9)}, r"transition\.obs"),
        ({"batch_size": 0}, "`batch_size` must be at least 1"),
        ({"warmup_steps": -1}, "`warmup_steps` must be at least 0"),
        ({"key": keys(2)}, "one key"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rl.OffPolicyRun(**good | change)


def test_a_run_does_not_join_its_first_steps_to_those_already_stored():
    run, _ = train(counting_run(warmup_steps=0), 2)
    again = rl.OffPolicyRun(run.agent, run.env, run.buffer, batch_size=4, warmup_steps=0, key=KEY)
    assert not run.buffer._ring.items.truncated.any()
    assert np.flatnonzero(again.buffer._ring.items.truncated).tolist() == [0, 1]


def test_recorded_actions_outside_the_space_are_refused():
    run, steps = counting_run(warmup_steps=0), jnp.zeros((2, 1))
    buffer = run.buffer.fill(window([0, 0], obs=steps[0], action=2, next_obs=steps))
    with pytest.raises(
        ValueError, match=r"`action` at step 0 .* holds 2, outside the bounds 0 to 1"
    ):
        rl.OffPolicyRun(run.agent, run.env, buffer, batch_size=4, warmup_steps=0, key=KEY)
