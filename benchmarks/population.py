"""A population beside a random search with the same members and env steps. Writes the table in docs/sweeps.md."""

import json
from pathlib import Path

from common import machine, replace_table, save, train
from learning import score

SHARED = (
    "-m algorithm=ppo env=pendulum cluster=inline logger=none stop.env_steps=60_000 stop.eval_return=null "
    "algorithm.lr=tag(log,interval(1e-6,1e-2)) sweep.num_samples=4"
)
SEARCHES = {"random": [], "pbt": ["sweep.interval_env_steps=12_000"]}
SEEDS = (0, 1)


def _last_evaluation(summary: Path) -> float:
    return json.loads(summary.read_text())["metrics"]["evaluation/episode_return_mean"]


def main() -> None:
    runs = []
    for seed in SEEDS:
        for search, more in SEARCHES.items():
            words = [*SHARED.split(), *more, f"sweep={search}", f"sweep.seed={seed}", f"seed={seed}"]
            folder, seconds = train(f"population-{search}-{seed}", words)
            winner = max(folder.glob("*/summary.json"), key=_last_evaluation).parent
            mean = score(winner, 100, seed)["latest"]["mean"]
            runs.append({"seed": seed, "search": search, "mean": mean, "seconds": seconds, "machine": machine()})
            print(f"{search}, seed {seed}: best {runs[-1]}", flush=True)
    save("population", {"runs": runs})
    rows = [[str(r["seed"]), f"`{r['search']}`", f"{r['mean']:.0f}", f"{r['seconds']:.0f} s"] for r in runs]
    head = ["Seed", "`sweep=`", "The winner's return", "Wall time"]
    replace_table("sweeps.md", "population", [head, *rows])


if __name__ == "__main__":
    main()
