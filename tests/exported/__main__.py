"""Writes the policies that are missing. It changes none that exists."""

import json

import eqx_rl as rl

from . import FOLDER, OBSERVATIONS, actions, build

answers = FOLDER / "actions.json"
expected = json.loads(answers.read_text()) if answers.exists() else {}
for name in OBSERVATIONS:
    for path in FOLDER / f"{name}.stablehlo", FOLDER / f"{name}.onnx":
        if not path.exists():
            agent, env = build(name)
            rl.export(path, agent, env.observation_space)
            expected[path.name] = actions(path)
answers.write_text(json.dumps(expected) + "\n")
