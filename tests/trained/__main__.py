"""Writes the folders that are missing. It changes none that exists."""

import json
import shutil
import tempfile
from pathlib import Path

import eqx_rl as rl

from . import CHECKPOINT, FOLDER, rerun
from .scripts import SCRIPTS, STEPS

rl.use_cpu_cores(2)
for name, script in SCRIPTS.items():
    if (FOLDER / name).exists():
        continue
    with tempfile.TemporaryDirectory() as scratch:
        killed, again = Path(scratch, "killed"), Path(scratch, "again")
        script(killed)
        # Of a sweep, the first block is done. A log keeps its rows from after the checkpoint.
        sorted(killed.rglob(CHECKPOINT))[-1].with_name(f"step-{STEPS:012d}.safetensors").unlink()
        expected = rerun(script, shutil.copytree(killed, again))
        (killed / "expected.json").write_text(json.dumps(expected) + "\n")
        shutil.copytree(killed, FOLDER / name)
    print("Wrote", name)
