"""Writes the folders that are missing. It changes none that exists."""

import json
import shutil
import tempfile
from pathlib import Path

import eqx_rl as rl

from . import CHECKPOINT, FOLDER, behaviour, intercepted
from .scripts import SCRIPTS, STEPS

rl.use_cpu_cores(2)
for name, script in SCRIPTS.items():
    if (FOLDER / name).exists():
        continue
    with tempfile.TemporaryDirectory() as scratch:
        killed = Path(scratch, "killed")
        with intercepted() as built:
            script(killed)
        # Of a sweep, the first block is done. A log keeps its rows from after the checkpoint.
        path = max(killed.rglob(CHECKPOINT))
        path.with_name(f"step-{STEPS:012d}.safetensors").unlink()
        run = rl.load(path, built[0])
        env = rl.member(run.env, 0) if run.population_shape else run.env
        expected = {"loaded": behaviour(run.agent, env)}
        (killed / "expected.json").write_text(json.dumps(expected) + "\n")
        shutil.copytree(killed, FOLDER / name)
    print("Wrote", name)
