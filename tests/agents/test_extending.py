"""An agent that is written outside the package gets all that ours do."""

import ast
import runpy

import jax
import pytest

import eqx_rl as rl

from ..helpers import KEY, ROOT, assert_same, keys, train

EXAMPLE = ROOT / "examples" / "custom_agent.py"


def test_it_uses_public_names_alone():
    for node in ast.walk(ast.parse(EXAMPLE.read_text())):
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("eqx_rl"))


@pytest.mark.slow
def test_it_learns_as_a_sharded_population_and_resumes_to_the_same_bits(tmp_path, optimized):
    make_runs, steps = runpy.run_path(str(EXAMPLE))["make_runs"], 40_000
    whole, history = train(make_runs(keys(4)), steps, records=4)
    assert len(whole.agent.gamma.sharding.device_set) == min(jax.device_count(), 4)
    returns = rl.evaluate(whole.agent, whole.env, episodes=8, key=KEY, env_per_member=True)
    assert returns.mean(1).min() > 100  # Random play gets 22.

    def fail(run, history):
        if run.steps[0] == steps // 2:
            raise OSError("The machine is gone.")

    settings = {"records": 4, "checkpoints": rl.Checkpoints(tmp_path, every_steps=8_000)}
    with pytest.raises(OSError, match="gone"):
        train(make_runs(keys(4)), steps, callbacks=fail, **settings)
    seen = []
    resumed, rest = train(
        make_runs(keys(4)), steps, callbacks=lambda run, _: seen.append(run.steps[0]), **settings
    )
    assert seen == [20_000, 30_000, 40_000]
    assert_same((resumed, rest.metrics), (whole, history.metrics))
