"""What this machine is. Run as a script, it prints that as JSON."""

import functools
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

# Processes share a GPU, so none may claim most of its memory at the start.
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def cores():
    """How many this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


def processor():
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.+)", info.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def describe():
    """JAX's platform and, in words, the hardware and the versions. This starts JAX."""
    import jax

    devices = jax.devices()
    hardware = f"{cores()} core{'s' * (cores() > 1)} of {processor()}"
    if on_gpu := devices[0].platform != "cpu":
        hardware = f"{len(devices)} {devices[0].device_kind}"
    return {
        "platform": "gpu" if on_gpu else "cpu",
        "devices": len(devices) if on_gpu else cores(),
        "hardware": hardware,
        "versions": f"Python {platform.python_version()}, JAX {jax.__version__}",
    }


@functools.cache
def machine():
    """`describe` in another process, which leaves this one without JAX."""
    return json.loads(subprocess.check_output([sys.executable, __file__], env=os.environ | SHARING))


def print_machine():
    print("{hardware}, {versions}".format(**machine()))


if __name__ == "__main__":
    print(json.dumps(describe()))
