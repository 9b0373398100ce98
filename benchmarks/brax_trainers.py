"""brax's own PPO and APG, on the tasks and step counts that `learning.py` gives ours."""

import subprocess

from harness import HERE, peer_python

# The trainers call `jax.device_put_replicated`, which JAX 0.10 has removed.
python = peer_python("brax", "brax==0.14.2", "mujoco<4", "mujoco-mjx<4", "jax==0.9.0")
subprocess.run([python, HERE / "contenders" / "peers_brax.py"], check=True)
