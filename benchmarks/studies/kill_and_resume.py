"""Kills a training process with SIGKILL again and again, and compares where it ends, bit for bit.

Every other kill comes while a checkpoint is being written, and the rest at random moments. Each
resumption is a fresh process.
"""

import argparse
import inspect
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("presets", nargs="*", default=["dqn"], help="names in rl.presets")
parser.add_argument("--kills", type=int, default=20)
parser.add_argument("--steps", type=int, default=40_000)
parser.add_argument("--capacity", type=int, default=100_000)
parser.add_argument("--seed", type=int, default=0, help="of the moments")
parser.add_argument("--work-in", type=Path, help=argparse.SUPPRESS)
args = parser.parse_args()
# Enough that no kill comes after the end, few enough that records and checkpoints interleave.
EVERY = args.steps // (4 * args.kills + 3)


def work(name, folder):
    """The script that is killed. It ends by saving its run and history."""
    import equinox as eqx
    import jax.random as jr

    import eqx_rl as rl

    rl.use_cpu_cores(2)
    preset = getattr(rl.presets, name)
    small = {"hidden": (16,), "capacity": args.capacity, "warmup_steps": 64, "batch_size": 16}
    small |= {"horizon": 3, "num_samples": 32, "num_elites": 4, "num_heads": 2, "num_critics": 2}
    small = {k: v for k, v in small.items() if k in inspect.signature(preset).parameters}

    def make(task):
        env = rl.GymnaxEnv(task)
        build = eqx.filter_jit(eqx.filter_vmap(lambda key: preset(env, key=key, **small)))
        return build(jr.split(jr.key(0), 4))

    try:
        runs = make("CartPole-v1")
    except TypeError:  # The agent needs continuous actions.
        runs = make("Pendulum-v1")
    checkpoints = rl.Checkpoints(folder, every_steps=EVERY) if folder.name == "killed" else None
    runs, history = rl.train(runs, args.steps, progress=False, donate=True, checkpoints=checkpoints)
    rl.save(folder.with_suffix(".safetensors"), (runs, vars(history)))


def start(name, folder):
    sizes = [f"--{option}={vars(args)[option]}" for option in ("kills", "steps", "capacity")]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder.parent / "cache")}
    cache |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-m", __spec__.name, name, *sizes, f"--work-in={folder}"]
    with (folder.parent / "errors").open("w") as errors:
        return subprocess.Popen(command, env=cache | os.environ, stderr=errors)


def wait_for(condition, process, folder):
    while not condition():
        if process.poll() is not None:
            sys.exit("The process ended by itself.\n" + (folder.parent / "errors").read_text())
        time.sleep(0.0005)


def finish(name, folder):
    if start(name, folder).wait():
        sys.exit((folder.parent / "errors").read_text())
    return folder.with_suffix(".safetensors").read_bytes()


def newest(folder):
    return max((int(path.stem[5:]) for path in folder.glob("step-*.safetensors")), default=0)


def is_writing(folder):
    return any(folder.glob(".*.unfinished"))


def kill(name, folder, in_write, moments):
    """Lets a process resume and write two checkpoints, and kills it some time after."""
    process, times = start(name, folder), []
    try:
        for _ in range(2):
            before = newest(folder)
            wait_for(lambda before=before: newest(folder) > before, process, folder)
            times.append(time.monotonic())
        if in_write:
            wait_for(lambda: is_writing(folder), process, folder)
        else:
            time.sleep(moments.uniform(0, times[1] - times[0]))
    finally:
        process.kill()
    if process.wait() != -signal.SIGKILL:
        sys.exit("The process ended before it was killed: raise --steps.")
    return newest(folder), is_writing(folder)


def compare(name):
    moments = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        expected, folder = finish(name, Path(scratch, "whole")), Path(scratch, "killed")
        kills = [kill(name, folder, i % 2 == 0, moments) for i in range(args.kills)]
        same = finish(name, folder) == expected
    print(
        f"{name}: {len(kills)} kills, {sum(torn for _, torn in kills)} of them in a write. Resumed "
        f"at steps {[steps for steps, _ in kills]}. Run and history, {len(expected):,} bytes: "
        + ("the same bits" if same else "DIFFERENT"),
        flush=True,
    )
    return same


if args.work_in:
    work(args.presets[0], args.work_in)
else:
    sys.exit(not all([compare(name) for name in args.presets]))
