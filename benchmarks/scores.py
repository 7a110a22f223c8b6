"""Checks that a run's score is honest, and that a kill costs a run nothing but time. It rewrites a table of the docs.

`blackjack` holds each run's interval against its policy's exact value. `kills` kills PPO on Pendulum, and resumes it.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import ROOT, load, read_rows, replace_table, save

import rlpipe

_UNREACHABLE = 0.2  # the optimal policy is worth -0.043
_CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}  # drawn with replacement
_KILLED_AT = (0.05, 0.2, 0.4, 0.6, 0.8)  # shares of the budget
_PENDULUM_SOLVED = -250


def _points(total: int, has_ace: bool) -> int:
    return total + 10 if has_ace and total <= 11 else total


@functools.cache
def _after_sticking(points: int, total: int, has_ace: bool) -> float:
    """The player's expected reward, where the dealer holds `total` with each ace as 1 and draws up to 17."""
    if (dealer := _points(total, has_ace)) >= 17:
        return 1.0 if dealer > 21 else float((points > dealer) - (points < dealer))
    return sum(p * _after_sticking(points, total + card, has_ace or card == 1) for card, p in _CARDS.items())


def blackjack_value(hits: Callable[[tuple[int, int, int]], bool]) -> float:
    """The exact expected return of a policy on Blackjack-v1, by dynamic programming."""

    @functools.cache
    def value(total: int, has_ace: bool, shown: int, is_natural: bool = False) -> float:
        if (points := _points(total, has_ace)) > 21:
            return -1.0
        if hits((points, shown, int(points != total))):
            return sum(p * value(total + card, has_ace or card == 1, shown) for card, p in _CARDS.items())
        if is_natural:  # it wins, unless the dealer has one too
            return 1 - {1: _CARDS[10], 10: _CARDS[1]}.get(shown, 0)
        return _after_sticking(points, shown, shown == 1)

    return sum(
        p * q * r * value(first + second, 1 in (first, second), shown, {first, second} == {1, 10})
        for first, p in _CARDS.items()
        for second, q in _CARDS.items()
        for shown, r in _CARDS.items()
    )


def blackjack_run(run_dir: Path, seed: int, overrides: list[str]) -> dict[str, Any]:
    settings = f"env=gym env.id=Blackjack-v1 cluster=inline logger=none stop.eval_return={_UNREACHABLE} seed={seed}"
    rlpipe.train([*settings.split(), *overrides, f"run_dir={run_dir}"], quiet=True)
    policy = rlpipe.load_policy(run_dir)
    highest = max(row["mean"] for row in read_rows(run_dir / "evaluations.jsonl"))
    return _outcome(run_dir) | {"seed": seed, "true": blackjack_value(policy.act), "highest_evaluation": highest}


def killed_run(run_dir: Path, seed: int, overrides: list[str], share: float) -> dict[str, Any]:
    from rlpipe.config.compose import compose

    settings = ["algorithm=ppo", "env=pendulum", "logger=none", f"seed={seed}", *overrides]
    due, command = share * compose(settings)[0]["stop"]["env_steps"], [sys.executable, "-m", "rlpipe"]
    with subprocess.Popen([*command, *settings, f"run_dir={run_dir}"], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        while _env_steps(run_dir) < due and process.poll() is None:
            time.sleep(0.2)
        time.sleep(1)  # so that the kill does not always follow a report
        process.kill()
    if (run_dir / "summary.json").exists():
        sys.exit(f"the run ended before it could be killed at {due:,.0f} env steps")
    killed_at = _env_steps(run_dir)
    subprocess.run([*command, "resume", str(run_dir)], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return _outcome(run_dir) | {"seed": seed, "killed_at": killed_at}


def _env_steps(run_dir: Path) -> int:
    path = run_dir / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["num_env_steps_sampled_lifetime"] if lines else 0


def _outcome(run_dir: Path) -> dict[str, Any]:
    summary = json.loads((run_dir / "summary.json").read_text())
    return {
        "reason": summary["reason"],
        "score": summary["score"],
        "env_steps": summary["metrics"]["num_env_steps_sampled_lifetime"],
        "lost_steps": summary["metrics"].get("num_env_steps_lost_lifetime", 0),
    }


def redraw() -> None:
    rows = [["Measurement", "Overrides", "Result"]]

    def add(task: str, result: dict[str, Any], text: str) -> None:
        overrides = f"`{' '.join(result['overrides'])}`" if result["overrides"] else "None"
        rows.append([task, overrides, text])

    if result := load("scores_blackjack"):
        runs = result["runs"]
        held = sum(run["score"]["low"] <= run["true"] <= run["score"]["high"] for run in runs)
        stopped = sum(run["reason"] == "stop.eval_return" for run in runs)
        true, score, highest = (
            sum(column) / len(runs)
            for column in zip(*((r["true"], r["score"]["mean"], r["highest_evaluation"]) for r in runs), strict=True)
        )
        add(
            f"Ape-X on Blackjack-v1, inline, with `stop.eval_return={_UNREACHABLE}`, which no policy can reach",
            result,
            f"The interval holds the policy's exact value in {held} of {len(runs)} seeds, and the goal ends {stopped}. "
            f"On average the value is {true:.3f}, the score {score:.3f}, and the highest evaluation {highest:.3f}",
        )
    if result := load("scores_kills"):
        scores = [run["score"]["mean"] for run in result["runs"]]
        add(
            f"PPO on Pendulum, killed with SIGKILL at one of {len(_KILLED_AT)} moments and resumed",
            result,
            f"{sum(score > _PENDULUM_SOLVED for score in scores)} of {len(scores)} runs end above {_PENDULUM_SOLVED}, "
            f"with scores from {min(scores):.0f} to {max(scores):.0f}",
        )
    replace_table("scores.md", "scores", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["blackjack", "kills"], help="without one, it only redraws")
    parser.add_argument("overrides", nargs="*", help="for each run, such as stop.env_steps=1e5")
    args = parser.parse_args()
    plans: dict[str | None, list[Any]] = {
        "blackjack": [functools.partial(blackjack_run, seed=seed) for seed in range(20)],
        "kills": [functools.partial(killed_run, seed=seed, share=share) for seed in range(2) for share in _KILLED_AT],
    }
    runs = []
    for plan in plans.get(args.part, []):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(plan(Path(folder, "run"), overrides=args.overrides))
        print(runs[-1], flush=True)
        save(f"scores_{args.part}", {"overrides": args.overrides, "runs": runs})
    redraw()


if __name__ == "__main__":
    main()
