"""Timing contenders side by side.

Each contender lives in a process of its own, so that peers can have other versions of JAX. All
compile first, one after another, and then take turns: a slow spell of the machine hits them alike.
"""

import dataclasses
import json
import os
import platform
import statistics
import subprocess
import sys
import time
import venv
from pathlib import Path

HERE = Path(__file__).parent
REJAX = ("rejax", "rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2")
TORCH = ("torch", "torch==2.13.0", "sbx-rl", "pytorch-mppi", "jax==0.10.2")
_TAG = "result: "


@dataclasses.dataclass
class Contender:
    name: str
    script: str
    settings: dict = dataclasses.field(default_factory=dict)
    python: str = sys.executable


def peer_python(name, *requirements):
    """The interpreter of a virtual environment that holds a peer, made on first use."""
    folder = Path(os.environ.get("EQX_RL_PEERS", HERE / ".peers")) / name
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    stamp = folder / "requirements.json"
    if not stamp.exists() or json.loads(stamp.read_text()) != list(requirements):
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
        stamp.write_text(json.dumps(requirements))
    return str(python)


def serve(setup):
    """The contender's side. `setup(**settings)` gives a function that works and counts its work."""
    work = setup(**json.loads(sys.argv[1]))
    while True:
        began = time.perf_counter()
        units = work()
        print(_TAG + json.dumps([time.perf_counter() - began, units]), flush=True)
        if not sys.stdin.readline():
            return


def _answer(process):
    for line in process.stdout:
        if line.startswith(_TAG):
            return json.loads(line.removeprefix(_TAG))
    raise RuntimeError(f"{process.args} stopped without a result.")


def race(contenders, *, rounds, unit):
    """Prints each contender's time for one `unit` of work, and its ratio to the first one's."""
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    processes, firsts = [], []
    try:
        for contender in contenders:
            script = HERE / "contenders" / contender.script
            command = [contender.python, script, json.dumps(contender.settings)]
            paths = os.pathsep.join(filter(None, [str(HERE), environment.get("PYTHONPATH")]))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            env = environment | {"PYTHONPATH": paths}
            processes.append(subprocess.Popen(command, env=env, **pipes))
            firsts.append(_answer(processes[-1])[0])
        turns = [[_turn(process) for process in processes] for _ in range(rounds)]
    finally:
        for process in processes:
            process.kill()
    print(f"\n| Contender | µs per {unit} (range) | Ratio | Compile, s |\n|---|---|---|---|")
    costs = [[1e6 * seconds / units for seconds, units in turn] for turn in turns]
    for i, contender in enumerate(contenders):
        own = [turn[i] for turn in costs]
        ratio = statistics.median(turn[i] / turn[0] for turn in costs)
        compiling = max(firsts[i] - statistics.median(turn[i][0] for turn in turns), 0)
        spread = f"{statistics.median(own):,.1f} ({min(own):,.1f} to {max(own):,.1f})"
        print(f"| {contender.name} | {spread} | {ratio:.2f} | {compiling:.1f} |", flush=True)


def _turn(process):
    process.stdin.write("\n")
    process.stdin.flush()
    return _answer(process)


def describe_machine():
    code = "import jax; print(f'JAX {jax.__version__}, {jax.devices()[0].device_kind}')"
    found = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    print(f"Python {platform.python_version()}, {found.stdout.strip()}, {os.cpu_count()} cores")


def use_all_cores():
    """One JAX device for each core, for contenders that cannot import eqx_rl."""
    import jax

    jax.config.update("jax_num_cpu_devices", os.cpu_count())


def spread(f, members, devices=None):
    """`f` mapped over members and sharded over as many devices as divide them, with donation."""
    import jax
    from jax.sharding import AxisType, PartitionSpec

    count = devices or max(n for n in range(1, jax.device_count() + 1) if members % n == 0)
    mesh = jax.make_mesh((count,), ("members",), axis_types=(AxisType.Auto,))
    specs = PartitionSpec("members")
    mapped = jax.shard_map(jax.vmap(f), mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
    return jax.jit(mapped, donate_argnums=0)
