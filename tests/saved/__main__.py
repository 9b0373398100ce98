"""Writes the files that are missing. It changes none that exists."""

import json
import shutil
import tempfile
from pathlib import Path

import jax.random as jr

import eqx_rl as rl

from . import BUILDERS, FOLDER, behaviour, train_dqn

answers = FOLDER / "behaviour.json"
expected = json.loads(answers.read_text()) if answers.exists() else {}
for name, build in BUILDERS.items():
    if not (path := FOLDER / f"{name}.safetensors").exists():
        rl.save(path, tree := build(jr.key(1)))
        expected[name] = behaviour(tree).tolist()
answers.write_text(json.dumps(expected, indent=1) + "\n")

if not (path := FOLDER / "step-000000000006.safetensors").exists():
    with tempfile.TemporaryDirectory() as folder:
        train_dqn(8, folder)
        shutil.copy(Path(folder, path.name), path)
