import pytest

import eqx_rl as rl

from ..helpers import run_code


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    code = f"""
        import os
        os.environ.pop("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", None)
        import jax, eqx_rl as rl
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 1)
        key = jax.random.key(0)  # The call need not come before the first compilation.
        print(rl.use_disk_cache({str(tmp_path)!r}) == rl.use_disk_cache())
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        env = rl.GymnaxEnv("CartPole-v1")
        run, _ = rl.train(rl.presets.pqn(env, hidden=(), key=key), 1_024, progress=False)
        returns = rl.evaluate(run.agent, env, episodes=2, key=key)
        print(sum(name.endswith("cache_misses") for name in events), returns.sum())
    """
    first = run_code(code).split()
    second = run_code(code).split()
    assert first[0] == "True" and int(first[1]) > 0 and any(tmp_path.iterdir())
    assert second == ["True", "0", first[2]]


def test_a_file_is_no_folder_for_the_cache(tmp_path):
    path = tmp_path / "notes.txt"
    path.touch()
    with pytest.raises(ValueError, match="must name a folder"):
        rl.use_disk_cache(path)
