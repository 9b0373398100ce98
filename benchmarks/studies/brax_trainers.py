"""brax's own PPO and APG, on the tasks and step counts that `learning.py` gives ours."""

import subprocess

from common.harness import HERE
from common.machine import print_machine
from common.peers import BRAX

print_machine()
subprocess.run([BRAX.python(), HERE / "contenders" / "peers_brax.py"], check=True)
