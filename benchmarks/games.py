"""Reruns rows of the table in docs/agents.md: games.py ROW [--seeds N ...]."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import ROOT, in_process, load, machine, replace_table, save, train

_PLAYERS = {
    "a perfect player": "benchmarks.opponents.perfect_tictactoe",
    "a random player": "null",
    "one that looks two moves ahead": "benchmarks.opponents.two_moves_ahead",
}
# The id, the seconds of training, and the opponents.
ROWS = {
    "tictactoe": ("classic/tictactoe_v3", 120, ["a perfect player"]),
    "connect_four": ("classic/connect_four_v3", 900, ["a random player", "one that looks two moves ahead"]),
    "simple_spread": ("mpe2:mpe/simple_spread-v4", 300, []),
}
_EPISODES = 200


def run_seed(name: str, seed: int) -> dict[str, Any]:
    env_id, seconds, opponents = ROWS[name]
    overrides = ["env=pettingzoo", f"env.id={env_id}", "stop.env_steps=null", f"stop.time_s={seconds}", f"seed={seed}"]
    run_dir, _ = train(f"{name}-{seed}", overrides)
    run: dict[str, Any] = {"machine": machine()}
    if opponents:
        return run | {who: _score(run_dir, f"evaluation.opponent={_PLAYERS[who]}") for who in opponents}
    return run | {"team": _score(run_dir)}


def run_peers(name: str, seeds: list[int]) -> list[float]:
    """Side by side, since each counts its own thread's time."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda seed: in_process("games_peer.py", seed, ROWS[name][1], _EPISODES), seeds))


def _score(run_dir: Path, *overrides: str) -> dict[str, float]:
    command = [sys.executable, "-m", "rlpipe", "eval", str(run_dir), "--json", f"--episodes={_EPISODES}", *overrides]
    result = json.loads(subprocess.check_output(command, cwd=ROOT))
    return {key: result[key] for key in ("mean", "win_rate", "draw_rate", "loss_rate", "env_steps") if key in result}


def redraw(results: dict[str, Any]) -> None:
    duels = [["Game", "Training", "Against", "Seed", "Env steps", "Won", "Drawn", "Lost"]]
    teams = [["Game", "Training", "Seed", "rlpipe", "Stable-Baselines3"]]
    for name, (env_id, seconds, opponents) in ROWS.items():
        for seed, run in sorted(results.get(name, {}).items()):
            game = [f"`{env_id}`", f"{seconds} s"]
            for who in opponents:
                shares = [f"{run[who][key]:.1%}" for key in ("win_rate", "draw_rate", "loss_rate")]
                duels.append([*game, who, seed, f"{run[who]['env_steps']:,}", *shares])
            if not opponents:
                teams.append([*game, seed, f"{run['team']['mean']:.1f}", f"{run['sb3']:.1f}"])
    for mark, rows in (("self-play", duels), ("games", teams)):
        if rows[1:]:
            replace_table("agents.md", mark, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()
    results = {name: runs for name, runs in (load("games") or {}).items() if name in ROWS}
    peers = [] if ROWS[args.row][2] else run_peers(args.row, args.seeds)
    for index, seed in enumerate(args.seeds):
        run = run_seed(args.row, seed) | ({"sb3": peers[index]} if peers else {})
        results.setdefault(args.row, {})[str(seed)] = run
        print(f"{args.row}, seed {seed}: best {run}", flush=True)
        save("games", results)
    redraw(results)


if __name__ == "__main__":
    main()
