"""AlphaZero learns a board game by playing itself. It needs the extras `mctx` and `pgx`.

Prints each seed's score against random play as it learns, and then its results against random play
and against its own search without the network.
"""

import argparse

import equinox as eqx
import jax.random as jr

import eqx_rl as rl


def report(name, result):
    shares = (x.mean(1) for x in (result.wins, result.draws, result.losses))
    for i, (wins, draws, losses) in enumerate(zip(*shares)):
        print(f"seed {i} against {name}: wins {wins:.0%}, draws {draws:.0%}, loses {losses:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="tic_tac_toe", help="of Pgx, such as connect_four")
    parser.add_argument("--seeds", type=int, default=2, help="how many agents to train")
    parser.add_argument("--steps", type=float, default=1_000_000, help="moves of self-play")
    parser.add_argument("--simulations", type=int, default=16, help="in the search for a move")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.seeds, args.steps, args.simulations) < 1:
        parser.error("--seeds, --steps and --simulations must be positive")

    rl.use_disk_cache()
    rl.use_cpu_cores()
    train_key, test_key = jr.split(jr.key(args.seed))
    game = rl.PgxEnv(args.game)

    @eqx.filter_jit
    @eqx.filter_vmap
    def make(key):
        return rl.presets.alphazero(game, num_simulations=args.simulations, key=key)

    def against_random(runs):
        return rl.match(runs.agent, None, game, games=100, key=test_key)

    runs = make(jr.split(train_key, args.seeds))
    runs, history = rl.train(runs, args.steps, records=6, evaluate=against_random, donate=True)
    for i, scores in enumerate(history.evaluation):
        print(f"seed {i} scores", *(f"{x:.2f}" for x in scores))

    report("random play", against_random(runs))
    search = rl.SearchPolicy(rl.member(runs.agent, 0).search)
    report("search alone", rl.match(runs.agent, search, game, games=100, opening=2, key=test_key))
