"""The peers' virtual environments, made on first use.

They lie in `EQX_RL_PEERS`, by default `benchmarks/.peers`. `EQX_RL_PEER_<NAME>`, such as
`EQX_RL_PEER_TORCH`, names an interpreter to use instead, and then nothing is installed.
"""

import dataclasses
import functools
import json
import os
import subprocess
import venv
from pathlib import Path

from common.machine import machine

FOLDER = Path(os.environ.get("EQX_RL_PEERS", Path(__file__).parents[1] / ".peers"))


class Unavailable(Exception):
    """A contender could not be installed, or it failed. The message says why."""


@dataclasses.dataclass(frozen=True)
class Peer:
    name: str
    requirements: tuple[str, ...]

    def python(self):
        """An interpreter that has the requirements."""
        if given := os.environ.get(f"EQX_RL_PEER_{self.name.upper()}"):
            return given
        folder, requirements = FOLDER / self.name, self.requirements
        if machine()["platform"] == "gpu":
            folder = FOLDER / f"{self.name}-gpu"
            requirements = tuple(r.replace("jax==", "jax[cuda13]==") for r in requirements)
        if failure := _install(folder, requirements):
            raise Unavailable(f"not installed ({failure})")
        return _interpreter(folder)


REJAX = Peer("rejax", ("rejax==0.1.3", "gymnax==0.0.9", "jax==0.10.2"))
JAXNASIUM = Peer("jaxnasium", ("jaxnasium[algs]==0.1.1", "jax==0.10.2"))
TORCH = Peer("torch", ("torch==2.13.0", "sbx-rl", "sb3-contrib", "pytorch-mppi", "jax==0.10.2"))
# It gets the MuJoCo that the extra `test` gives us, so that both learn in the same physics.
SBX = Peer("sbx", ("torch==2.13.0", "sbx-rl", "gymnasium[mujoco]", "mujoco<4", "jax==0.10.2"))
BASELINES = Peer(
    "baselines", ("stable-baselines3==2.9.2", "gymnasium[box2d,mujoco]<1.4", "mujoco<4")
)
RLTOOLS = Peer("rltools", ("rltools==2.2.1", "gymnasium"))
FLASHBAX = Peer("flashbax", ("flashbax==0.1.3", "jax==0.10.2"))
CPPRB = Peer("cpprb", ("cpprb==11.0.0",))
# brax's trainers call `jax.device_put_replicated`, which JAX 0.10 has removed.
BRAX = Peer("brax", ("brax==0.14.2", "mujoco<4", "mujoco-mjx<4", "jax==0.9.0"))
# The releases of arch that rliable 1.2 allows fail to import with pandas 3.
RLIABLE = Peer("rliable", ("rliable==1.2.0", "pandas<3"))


def _interpreter(folder):
    return str(folder / "bin" / "python")


@functools.cache  # So that an installation fails only once.
def _install(folder, requirements):
    """Why the environment could not be made, or `None`."""
    stamp = folder / "requirements.json"
    if stamp.exists() and json.loads(stamp.read_text()) == list(requirements):
        return None
    print(f"Installing {' '.join(requirements)}", flush=True)
    impatient = ["--retries=1", "--timeout=10", "--disable-pip-version-check"]
    command = [_interpreter(folder), "-m", "pip", "install", "-q", *impatient, *requirements]
    try:
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run(command, check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        print(error.stderr or error, flush=True)
        lines = (error.stderr or "").splitlines()
        return next((x for x in reversed(lines) if x.startswith("ERROR")), "`venv` or pip failed")
    stamp.write_text(json.dumps(requirements))
    return None
