"""bc and iql on the datasets of offline_data.py, beside the logged returns and d3rlpy.

    python benchmarks/offline.py [DATASET ...] [--methods bc iql] [--seeds 0 1]
    python benchmarks/offline.py --methods d3rlpy_bc d3rlpy_iql --peer PYTHON      # one that has d3rlpy 2.8.1

No environment takes part in training or in choosing a policy. Each is played afterwards, on the same episodes. What is
in benchmarks/results/offline.json already is not measured again.
"""

import argparse
import tempfile
import time
from typing import Any

import numpy as np
from common import in_process, load, replace_table, save
from offline_data import NAMES, at_random, dataset, env_of, mean_return

import rlpipe
from rlpipe.sources.dataset import Logs
from rlpipe.spec.env_config import EnvConfig
from rlpipe.store.checkpoints import load_checkpoint

METHODS = ("bc", "iql", "d3rlpy_bc", "d3rlpy_iql")


def about(name: str) -> dict[str, Any]:
    logs = Logs("dataset", str(dataset(name)))
    episodes = logs.read(logs.spec(EnvConfig(kind="none")))
    random = mean_return(name, at_random(env_of(name), 0))["mean"]
    return {"steps": len(episodes.reward), "logged": episodes.returns.mean(), "random": random}


def measure(name: str, algorithm: str, seed: int) -> dict[str, Any]:
    """The CPU time is that of the whole call, with reading the data, compiling and the held-out evaluations."""
    with tempfile.TemporaryDirectory() as folder:
        words = f"algorithm={algorithm} env=none cluster=inline logger=none seed={seed}".split()
        start = time.process_time()
        result = rlpipe.train([*words, f"data.path={dataset(name)}", f"run_dir={folder}/run"], quiet=True)
        found = {"cpu_s": time.process_time() - start, "updates": result.metrics["num_updates_lifetime"]}
        found["best_update"] = load_checkpoint(result.run_dir).snapshot.counters.updates
        return found | mean_return(name, rlpipe.load_policy(result.run_dir).act)


def table(results: dict[str, Any]) -> list[list[str]]:
    rows = [["Dataset", "Steps", "Random", "Logged", "`bc`", "`iql`", "d3rlpy's BC", "d3rlpy's IQL"]]
    for name in filter(results.__contains__, NAMES):
        own = results[name]
        rows.append([name, f"{own['steps']:,}", f"{own['random']:,.0f}", f"{own['logged']:,.0f}"])
        for runs in (own.get(method, {}).values() for method in METHODS):
            returns = "; ".join(f"{run['mean']:,.0f} ± {run['error']:,.0f}" for run in runs)
            rows[-1].append(f"{returns} ({np.mean([run['cpu_s'] for run in runs]):.0f} s)" if runs else "not measured")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--methods", nargs="*", default=METHODS[:2], choices=METHODS)
    parser.add_argument("--seeds", nargs="*", default=[0, 1], type=int)
    parser.add_argument("--peer", help="a Python that has d3rlpy, and can import this checkout's rlpipe")
    args, results = parser.parse_args(), load("offline") or {}
    for name in args.names:
        own = results[name] = results.get(name) or about(name)
        for method, seed in ((method, seed) for method in args.methods for seed in args.seeds):
            if str(seed) in own.get(method, {}) or (method == "d3rlpy_iql" and name.startswith("lunar")):
                continue  # d3rlpy has no IQL for discrete actions
            if method.startswith("d3rlpy_"):
                found = in_process("offline_peer.py", name, method.removeprefix("d3rlpy_"), seed, python=args.peer)
            else:
                print(name, method, seed, found := measure(name, method, seed), flush=True)
            own.setdefault(method, {})[str(seed)] = found
            save("offline", results)
    replace_table("from_logs.md", "offline", table(results))


if __name__ == "__main__":
    main()
