"""The replay, the learner around it, more runners, and the start-up, each measured alone."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from common import in_process, read_rows, replace_table, spread, train
from workloads import TIME, measure_ours

_PONG = ["env=atari", "env.game=pong"]
_RUNNERS = (1, 2, 4, 8, 16)
_SLEEPY = [
    *("env=gym", "env.id=benchmarks.sleepy:SleepyCartPole-v0", "replay.samples_per_insert=null"),
    *("cluster.num_envs_per_env_runner=1", "replay.learning_starts=200", "stop.env_steps=null"),
    *("stop.eval_return=null", "evaluation.every_env_steps=null", "evaluation.episodes=1"),
    "evaluation.max_episode_steps=10",
]
_BARE_RAY = "import time, ray; start = time.time(); ray.init(); print(start, time.time())"


def _replay(name: str, *settings: list[str]) -> dict[str, Any]:
    return {" ".join(overrides): in_process("replay.py", name, *overrides) for overrides in settings}


def scaling(seconds: float, rounds: int) -> dict[str, Any]:
    def rate(count: int) -> float:
        return measure_ours(f"sleepy-{count}", [*_SLEEPY, f"cluster.num_env_runners={count}"], seconds)["steps_per_s"]

    return {"rounds": [[rate(count) for count in _RUNNERS] for _ in range(rounds)]}


def own_classes(seconds: float, rounds: int) -> dict[str, Any]:
    """Each round measures the built-in classes, and then a user's algorithm and network together."""
    result: dict[str, Any] = {}
    for workload, network in {"cartpole": "Dense", "minatar": "Convolving"}.items():
        own = ["algorithm._target_=benchmarks.own_classes.Mine", f"network._target_=benchmarks.own_classes.{network}"]
        sides = {"built_in": [], "own": own}
        result[workload] = {side: [] for side in sides}
        for side in [*sides] * rounds:
            rates = measure_ours(f"{side}_{workload}", [f"experiment=bench_{workload}", *sides[side]], seconds)
            result[workload][side].append(rates["steps_per_s"])
    return {"workloads": result}


def start_up(seconds: float, rounds: int) -> dict[str, Any]:
    result: dict[str, list[float]] = {"rlpipe": [], "init": [], "script": []}
    for _ in range(rounds):
        start = time.time()
        rows = read_rows(train("start-up", ["stop.time_s=3"])[0] / "metrics.jsonl")
        result["rlpipe"].append(min(row["timestamp"] - row[TIME] for row in rows) - start)
        with tempfile.TemporaryDirectory() as home:
            # Without these, Ray listens on every interface and asks the cloud's metadata address where it is.
            Path(home, "ray_bootstrap_config.yaml").write_text("{}")
            quiet = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            env, start = (
                os.environ | quiet | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ADDRESS": "local"},
                time.time(),
            )
            called, ready = map(float, subprocess.check_output([sys.executable, "-c", _BARE_RAY], env=env).split()[-2:])
        result["init"].append(ready - called)
        result["script"].append(ready - start)
    return result


PARTS = {
    "replay_speed": lambda *_: in_process("replay.py", "speed"),
    "replay_memory": lambda *_: {
        "rounds": [
            _replay("memory", _PONG, [*_PONG, "algorithm=r2d2"], ["experiment=atari_r2d2_paper"]) for _ in range(3)
        ]
    },
    "replay_sampling": lambda *_: in_process("replay.py", "sampling", *_PONG),
    "replay_ingest": lambda *_: in_process("replay.py", "ingest", *_PONG),
    "r2d2_learner": lambda *_: in_process("replay.py", "learner", *_PONG, "algorithm=r2d2"),
    "stand_in": lambda *_: in_process("stand_in.py"),
    "own_classes": own_classes,
    "scaling": scaling,
    "start_up": start_up,
}


def publish(results: dict[str, dict[str, Any]]) -> None:
    rows = [["Work", "Measured", "For comparison"]]
    for workload, r in results.get("own_classes", {}).get("workloads", {}).items():
        rate, share = spread(r["own"], unit=" steps/s"), median(r["own"]) / median(r["built_in"])
        rows.append([f"A user's classes on `{workload}`", rate, f"{share:.0%} of the built-in classes' rate"])
    if r := results.get("r2d2_learner"):
        rate, share = spread(r["loop"], ".1f", " updates/s"), median(r["loop"]) / median(r["bare"])
        rows.append(["R2D2's learner on Pong, with its replay", rate, f"{share:.0%} of a bare loop's rate"])
    if r := results.get("stand_in"):
        busy = f"The stand-in is busy for {spread(r['busy'], '.0%')} of the time"
        rows.append(["Launching an update on a stand-in for a GPU", spread(r["launching_ms"], ".2f", " ms"), busy])
    if r := results.get("replay_speed"):
        for size in ("1M", "10M"):
            peer = f"{median(r[size]) / median(r['cpprb']):.2f} times cpprb's rate" if size == "1M" else ""
            rows.append([f"Sampling from {size} CartPole transitions", spread(r[size], unit=" items/s"), peer])
    if r := results.get("replay_sampling"):
        rows.append(["Sampling Pong transitions", spread(r["items_per_s"], unit=" items/s"), ""])
    if r := results.get("replay_ingest"):
        rate = f"{spread(r['steps_per_s'], unit=' steps/s')}, on {median(r['cores']):.2f} cores"
        rows.append(["Inserting Pong steps into one replay shard", rate, ""])
    if r := results.get("replay_memory"):
        for settings in r["rounds"][0]:
            reported, rss = ([one[settings][key] for one in r["rounds"]] for key in ("reported", "rss"))
            logged = f"`replay/bytes` reports {median(reported):.0f}"
            rows.append([f"Replay memory with `{settings}`", spread(rss, unit=" bytes a step"), logged])
    if r := results.get("scaling"):
        rates = dict(zip(_RUNNERS, zip(*r["rounds"], strict=True), strict=True))
        for count in _RUNNERS[1:]:
            linear = f"{median(rates[count]) / median(rates[1]) / count:.0%} of linear scaling"
            rows.append([f"{count} runners with a slow environment", spread(rates[count], unit=" steps/s"), linear])
    if r := results.get("start_up"):
        ours, init, script = (median(r[side]) for side in ("rlpipe", "init", "script"))
        ray = f"{ours / init:.2f} times as long as `ray.init()`, and {ours / script:.2f} times a script with only that"
        rows.append(["Start-up, to the first env step", spread(r["rlpipe"], ".1f", " s"), ray])
    replace_table("performance.md", "parts", rows)
