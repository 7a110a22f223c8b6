"""The env steps that the defaults need for 95% success at bit flipping: hindsight.py [BITS ...]"""

import sys

from common import ROOT, new_run_dir, replace_table

import rlpipe

BUDGETS = {15: 15_000, 25: 150_000}  # env steps, by the number of bits
SEEDS = 0, 1


class StopAtSuccess(rlpipe.Callback):
    def on_evaluation(self, run: rlpipe.Run, evaluation: rlpipe.Evaluation) -> None:
        if (evaluation.success_rate or 0) >= 0.99:  # with a margin, since 100 episodes may flatter a policy
            run.stop()


def success_of(policy: rlpipe.Policy, bits: int, episodes: int = 500) -> float:
    """On episodes that played no part in stopping the run."""
    from benchmarks.bit_flipping import BitFlipping

    env, successes = BitFlipping(bits), 0
    for seed in range(episodes):
        obs, terminated, truncated = env.reset(seed=seed)[0], False, False
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = env.step(policy.act(obs))
        successes += terminated
    return successes / episodes


def row(bits: int, seed: int) -> list[str]:
    task = {"env": "gym", "env.id": "benchmarks.bit_flipping:BitFlipping-v0", "env.kwargs.bits": bits}
    limits = {"stop.env_steps": BUDGETS[bits], "evaluation.episodes": 100}
    run = {"seed": seed, "cluster": "inline", "logger": "none", "run_dir": str(new_run_dir(f"bits-{bits}-{seed}"))}
    result = rlpipe.train(task | limits | run, callbacks=[StopAtSuccess()], quiet=True)
    steps, success = (
        result.metrics["num_env_steps_sampled_lifetime"],
        success_of(rlpipe.load_policy(result.run_dir), bits),
    )
    cells = [str(bits), str(seed), f"{BUDGETS[bits]:,}", f"{steps:,.0f}", f"{success:.1%}"]
    print(*cells, flush=True)
    return cells


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    rows = [row(bits, seed) for bits in map(int, sys.argv[1:] or BUDGETS) for seed in SEEDS]
    if not sys.argv[1:]:
        head = ["Bits", "Seed", "Budget", "Env steps taken", "Success in 500 fresh episodes"]
        replace_table("hindsight.md", "bit flipping", [head, *rows])
