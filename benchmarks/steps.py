"""Time per step: a rendered script against bare loops and the peers.

    python -m benchmarks.steps

All contestants of a round are alive together, and take turns of 100 steps in a shuffled
order. Every step counts but those of the first turn.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

from benchmarks.contestants import loop, script
from benchmarks.players import TURN, playing
from benchmarks.tables import CONTROL, in_rounds, print_table
from benchmarks.workload import BATCH

PEERS = ("ignite", "mmengine", "accelerate", "lightning")
CONTESTS = {"adamw": ("AdamW", 1), "sgd": ("SGD", 1), "ddp": ("AdamW", 2)}


def play_round(
    contestants: dict[str, list[str]], ranks: int, turns: int
) -> dict[str, float]:
    """Each contestant's mean microseconds per step."""
    with ExitStack() as stack:
        players = {
            name: stack.enter_context(playing(arguments, ranks))
            for name, arguments in contestants.items()
        }
        for player in players.values():
            player.take_turn()
        seconds = in_rounds({k: v.take_turn for k, v in players.items()}, turns)
    return {name: 1e6 * mean(own) / TURN for name, own in seconds.items()}


def contest(
    optimizer: str, ranks: int, args: argparse.Namespace, scratch: Path
) -> None:
    samples = (args.turns + 2) * TURN * BATCH * ranks
    contestants = {
        "Bare loop, fused": loop("bare", optimizer, samples),
        CONTROL: loop("bare", optimizer, samples),
        "specgen, full": script(scratch, optimizer, samples),
        "specgen, plain": script(scratch, optimizer, samples, epochs=1, script="plain"),
    }
    if ranks > 1:
        hooks = [{"_target_": "benchmarks.workload.IdleHook"}]
        hooked = script(scratch, optimizer, samples, epochs=1, hooks=hooks)
        contestants["specgen, full, with a hook"] = hooked
    else:
        for name in ("textbook", *(() if args.no_peers else PEERS)):
            contestants[name] = loop(name, optimizer, samples)
    rounds = [play_round(contestants, ranks, args.turns) for _ in range(args.rounds)]
    readings = {name: [each[name] for each in rounds] for name in contestants}
    title = optimizer if ranks == 1 else f"{optimizer} on {ranks} gloo ranks"
    print_table(title, "µs per step", readings)
    for baseline in ("specgen, full", "textbook"):
        if baseline in readings:
            pair = {name: readings[name] for name in (baseline, "specgen, plain")}
            print_table(f"{title}, against {baseline}", "µs per step", pair)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=CONTESTS)
    parser.add_argument("--rounds", type=int, default=5, help="of fresh processes")
    parser.add_argument("--turns", type=int, default=30, help="in each round")
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            contest(*CONTESTS[name], args, Path(scratch))


if __name__ == "__main__":
    main()
