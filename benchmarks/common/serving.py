"""The contender's side of the harness. It runs among the peers, so it needs no package."""

import importlib.metadata
import json
import math
import resource
import sys
import time

TAG = "result: "
_PACKAGES = {
    "cpprb": "cpprb",
    "equinox": "equinox",
    "flashbax": "flashbax",
    "gymnasium": "gymnasium",
    "gymnax": "gymnax",
    "jax": "jax",
    "jaxnasium": "jaxnasium",
    "pytorch_mppi": "pytorch-mppi",
    "rejax": "rejax",
    "rltools": "rltools",
    "sbx": "sbx-rl",
    "sb3_contrib": "sb3-contrib",
    "stable_baselines3": "stable-baselines3",
    "torch": "torch",
}


def serve(setup):
    """Warms up, and then works for one round whenever the harness names its length in seconds.

    `setup(**settings)` gives `work(count)`, which does `count` equal pieces of work without
    compiling anew, waits for their results, and returns how many units that was.
    """
    work = setup(**settings())

    def timed(count):
        began = time.perf_counter()
        units = work(count)
        return time.perf_counter() - began, units

    first, second, third = (timed(1)[0] for _ in range(3))  # Some compile again at the second call.
    answer(compile_seconds=max(first - third, 0) + max(second - third, 0), versions=versions())
    count, seconds = 1, third
    for line in sys.stdin:
        length = float(line)
        while seconds < length / 2:  # So short a time says little about a longer one.
            count = math.ceil(0.7 * count * length / seconds)
            seconds, _ = timed(count)
        count = max(round(count * length / seconds), 1)
        seconds, units = timed(count)
        answer(seconds_per_unit=seconds / units, **peak_memory())


def settings():
    return json.loads(sys.argv[1])


def answer(**facts):
    print(f"\n{TAG}{json.dumps(facts)}", flush=True)


def versions():
    loaded = [package for module, package in _PACKAGES.items() if module in sys.modules]
    return {package: importlib.metadata.version(package) for package in loaded}


def peak_resident_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_memory():
    """The peak of the GPU's memory if this process has used that, and otherwise of its own."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    used = 0
    if jax and jax.default_backend() != "cpu":
        used += sum(device.memory_stats()["peak_bytes_in_use"] for device in jax.devices())
    if torch and torch.cuda.is_initialized():
        used += torch.cuda.max_memory_allocated()
    return {"peak_bytes": used or peak_resident_bytes(), "on_gpu": used > 0}
