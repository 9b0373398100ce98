"""`rl.tune`: what it finds from wide ranges, its time beside plain Optuna, and how it scales.

Each measurement is a process of its own, whose time includes imports and compilation.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import equinox as eqx
import jax.random as jr
import numpy as np

import eqx_rl as rl

PPO_RANGES = {
    "learning_rate": rl.LogUniform(1e-5, 1e-1),
    "entropy_weight": rl.LogUniform(1e-5, 1e-1),
    "one_minus_gamma": rl.LogUniform(1e-4, 1e-1),
    "lambda_": rl.Uniform(0.5, 1.0),
    "clip": rl.Uniform(0.05, 0.5),
}
DQN_RANGES = {
    "learning_rate": rl.LogUniform(1e-5, 1e-1),
    "one_minus_gamma": rl.LogUniform(1e-4, 1e-1),
    "target_period": rl.Integers(1, 1_000, log=True),
}
RANGES = {"ppo": PPO_RANGES, "dqn": DQN_RANGES}
# The mean return of PPO in RL Baselines3 Zoo's `benchmark.md`, after a million steps.
ZOO = {"Acrobot-v1": -73.5, "LunarLander-v3": 242.1}
STEPS = {"Acrobot-v1": 2_000_000, "LunarLander-v3": 1_000_000}
TEST_KEY = 2**31  # No search has this seed.


def maker(preset, env):
    def make(key, one_minus_gamma, **settings):
        return getattr(rl.presets, preset)(env, gamma=1 - one_minus_gamma, **settings, key=key)

    return make


def environment(task):
    return rl.GymnaxEnv(task) if task != "LunarLander-v3" else rl.GymnasiumEnv(task, num_envs=16)


def score(task, seed):
    """Tunes, and then trains the winner on seeds that neither the search nor its finalists had."""
    began = time.perf_counter()
    env = environment(task)
    constant = maker("ppo", env)
    updates = -(-STEPS[task] // rl.presets.ppo(env, key=jr.key(0)).steps_per_iteration)

    def make(key, learning_rate, **settings):
        return constant(key, learning_rate=rl.LinearSchedule(learning_rate, 0, updates), **settings)

    best, study = rl.tune(make, PPO_RANGES, STEPS[task], trials=64, key=jr.key(seed))
    seconds = time.perf_counter() - began
    seeds, episodes = (8, 512) if task == "Acrobot-v1" else (4, 64)
    keys = jr.split(jr.key(TEST_KEY + seed), seeds)
    runs, _ = rl.train(eqx.filter_vmap(lambda key: make(key, **best))(keys), STEPS[task])
    returns = rl.evaluate(runs.agent, env, episodes=episodes, key=jr.key(TEST_KEY - 1)).mean(1)
    result = {"tuning_seconds": seconds, "best": best, "returns": returns.tolist()}
    return result | {"mean": float(returns.mean()), "zoo": ZOO[task], **study.user_attrs}


def together(preset, steps, trials=64, **options):
    make = maker(preset, rl.GymnaxEnv("CartPole-v1"))
    _, study = rl.tune(make, RANGES[preset], steps, trials=trials, key=jr.key(0), **options)
    return {"best": study.best_value, "trials": [trial.params for trial in study.trials]}


def one_by_one(preset, steps, trials, prunes):
    """The usual objective, on our own `train`, which compiles once for all these trials."""
    import optuna

    env = rl.GymnaxEnv("CartPole-v1")
    make = maker(preset, env)
    rungs = [steps // 16, steps // 4, steps] if prunes else [steps]

    def objective(trial):
        settings = {}
        for name, bounds in RANGES[preset].items():
            suggest = trial.suggest_int if isinstance(bounds, rl.Integers) else trial.suggest_float
            settings[name] = suggest(name, bounds.low, bounds.high)
        run = make(jr.key(trial.number), **settings)
        for made, end in zip([0, *rungs], rungs):
            run, _ = rl.train(run, end - made, records=1, donate=True, progress=False)
            value = float(rl.evaluate(run.agent, env, episodes=16, key=jr.key(0)).mean())
            trial.report(value, end)
            if end < steps and trial.should_prune():
                raise optuna.TrialPruned
        return value

    pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=rungs[0], reduction_factor=4)
    study = optuna.create_study(direction="maximize", pruner=pruner)
    for parameters in trials:
        study.enqueue_trial(parameters)
    study.optimize(objective, n_trials=len(trials))
    return {"best": study.best_value}


def comparison(seeds):
    tasks = {"Pole": rl.GymnaxEnv("CartPole-v1")}
    results = rl.compare({"DQN": rl.presets.dqn}, tasks, 10_000, seeds=seeds, key=jr.key(0))
    return {"score": float(np.mean(results.scores["DQN"]))}


def measured(function, **arguments):
    command = [sys.executable, "-m", "studies.tuning", "child", function.__name__]
    began = time.perf_counter()
    child = subprocess.run(command, input=json.dumps(arguments), capture_output=True, text=True)
    if child.returncode:
        sys.exit(child.stderr[-3_000:])
    return json.loads(child.stdout) | {"seconds": time.perf_counter() - began}


def speed(preset, steps):
    ours = measured(together, preset=preset, steps=steps, finalists=0)
    rows = {"`rl.tune`, the 64 trials": ours}
    rows["`rl.tune`, with its 12 runs on fresh seeds"] = measured(
        together, preset=preset, steps=steps
    )
    same = {"preset": preset, "steps": steps, "trials": ours["trials"]}
    rows["One by one"] = plain = measured(one_by_one, **same, prunes=False)
    rows["One by one, with Optuna's successive halving"] = measured(one_by_one, **same, prunes=True)
    print(f"| {preset} | Seconds | Share of one by one | Best score |\n|---|---|---|---|")
    for name, row in rows.items():
        share = row["seconds"] / plain["seconds"]
        print(f"| {name} | {row['seconds']:.0f} | {share:.2f} | {row['best']:.0f} |", flush=True)


def scaling():
    print("| Work | Seconds | Peak memory, MB |\n|---|---|---|")
    calls = {f"`tune`, {n} trials": (together, {"trials": n}) for n in (64, 640)}
    calls |= {f"`compare`, {n} seeds": (comparison, {"seeds": n}) for n in (8, 80)}
    for name, (function, arguments) in calls.items():
        if function is together:
            arguments |= {"preset": "dqn", "steps": 20_000}
        row = measured(function, **arguments)
        print(f"| {name} | {row['seconds']:.0f} | {row['megabytes']:,.0f} |", flush=True)


def child(name):
    rl.use_cpu_cores()
    function = {f.__name__: f for f in (score, together, one_by_one, comparison)}[name]
    result = function(**json.load(sys.stdin))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(json.dumps(result | {"megabytes": megabytes}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    studies = parser.add_subparsers(dest="study", required=True)
    scoring = studies.add_parser("score", help="tune PPO, and test the winner on new seeds")
    scoring.add_argument("task", choices=ZOO)
    scoring.add_argument("--seeds", type=int, nargs="+", default=[0], help="one search for each")
    timing = studies.add_parser("speed", help="beside Optuna's own loop, on CartPole")
    timing.add_argument("preset", choices=RANGES)
    timing.add_argument("--steps", type=int, default=500_000, help="of a whole trial")
    studies.add_parser("scaling", help="ten times the trials, and the seeds")
    studies.add_parser("child").add_argument("name")
    args = parser.parse_args()
    if args.study == "score":
        for seed in args.seeds:
            print(json.dumps(measured(score, task=args.task, seed=seed)), flush=True)
    elif args.study == "speed":
        speed(args.preset, args.steps)
    elif args.study == "scaling":
        scaling()
    else:
        child(args.name)
