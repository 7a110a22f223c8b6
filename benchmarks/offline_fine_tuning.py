"""Fine-tunes a clone of Pendulum's noisy controller: python benchmarks/offline_fine_tuning.py [ALGORITHM ...]

What is in benchmarks/results/offline_fine_tuning.json already is not measured again.
"""

import sys
import tempfile
from pathlib import Path

from common import load, read_rows, replace_table, save
from offline_data import FOLDER, dataset

import rlpipe

BUDGETS = {"sac": 40_000, "apex_dpg": 40_000, "ppo": 100_000}
SEEDS, _EVALUATIONS = (0, 1), 20
_QUIETLY = "cluster=inline", "logger=none"


def clone(seed: int) -> Path:
    if not (run_dir := FOLDER / f"pendulum-clone-{seed}").exists():
        words = "algorithm=bc", "env=none", f"data.path={dataset('pendulum-noisy')}", f"seed={seed}"
        rlpipe.train([*words, *_QUIETLY, f"run_dir={run_dir}"], quiet=True)
    return run_dir


def curve(algorithm: str, seed: int, *overrides: str) -> list[tuple[int, float]]:
    """Each evaluation's env steps, and its mean return over 64 episodes."""
    budget = BUDGETS[algorithm]
    words = [f"algorithm={algorithm}", "env=pendulum", f"init_from={clone(seed)}", f"seed={seed}", *_QUIETLY]
    words += [f"stop.env_steps={budget}", f"evaluation.every_env_steps={budget // _EVALUATIONS}"]
    with tempfile.TemporaryDirectory() as folder:
        run_dir = rlpipe.train([*words, *overrides, f"run_dir={folder}/run"], quiet=True).run_dir
        return [(row["env_steps"], round(row["mean"], 1)) for row in read_rows(run_dir / "evaluations.jsonl")]


def main() -> None:
    results = load("offline_fine_tuning") or {}
    for algorithm in sys.argv[1:] or BUDGETS:
        for seed in SEEDS:
            if str(seed) not in (own := results.setdefault(algorithm, {})):
                own[str(seed)] = curve(algorithm, seed)
                save("offline_fine_tuning", results)
    rows = [["Algorithm", "Env steps", "At step 0", "Lowest", "Last"]]
    for algorithm in filter(results.__contains__, BUDGETS):
        curves = [[mean for _, mean in points] for points in results[algorithm].values()]
        columns = zip(*((means[0], min(means), means[-1]) for means in curves), strict=True)
        rows.append([f"`{algorithm}`", f"{BUDGETS[algorithm]:,}", *(", ".join(f"{x:.0f}" for x in c) for c in columns)])
    replace_table("fine_tuning.md", "fine-tuning", rows)


if __name__ == "__main__":
    main()
