"""The replay, the learner around it, more runners, and the start-up, each measured alone."""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

from common import in_process, read_rows, replace_table, train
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
    def each(values: Iterable[float], form: str = ",.0f") -> str:
        return ", ".join(format(value, form) for value in values)

    rows = [["Work", "Result", "Rounds"]]
    for workload, r in results.get("own_classes", {}).get("workloads", {}).items():
        found = f"{median(r['own']) / median(r['built_in']):.0%} of the built-in ones"
        rounds = f"{each(r['own'])} steps/s; built in {each(r['built_in'])}"
        rows.append([f"A user's traceable algorithm and network, on {workload}", found, rounds])
    if r := results.get("r2d2_learner"):
        share = median(r["loop"]) / median(r["bare"])
        rounds = f"{each(r['loop'], '.1f')} updates/s; bare {each(r['bare'], '.1f')}"
        rows.append(["R2D2's learner on Pong, with its replay", f"{share:.0%} of a bare loop", rounds])
    if r := results.get("stand_in"):
        found = f"Busy {median(r['busy']):.0%}; {median(r['launching_ms']):.2f} ms of the launching thread an update"
        rounds = f"{each(r['busy'], '.0%')}; {each(r['launching_ms'], '.2f')} ms; {each(r['steps_per_s'])} steps/s"
        rows.append(["A stand-in device that takes 2.5 ms for 512 Pong transitions", found, rounds])
    if r := results.get("replay_speed"):
        ours, large, theirs = (median(r[side]) for side in ("1M", "10M", "cpprb"))
        rounds = f"{each(r['1M'])} items/s; cpprb {each(r['cpprb'])}"
        rows.append(["Sample 512 of 1M items, and update them", f"{ours / theirs:.2f} times cpprb", rounds])
        rows.append(["The same of 10M", f"{ours / large:.2f} times as long", f"{each(r['10M'])} items/s"])
    if r := results.get("replay_memory"):
        for settings in r["rounds"][0]:
            reported, rss = ([one[settings][key] for one in r["rounds"]] for key in ("reported", "rss"))
            found = f"{median(reported):.0f} bytes a step, and {median(rss):.0f} by RSS"
            rows.append([f"Replay memory, `{settings}`", found, f"RSS {each(rss)}"])
    if r := results.get("replay_ingest"):
        found = f"{median(r['steps_per_s']):,.0f} steps/s on {median(r['cores']):.2f} cores"
        rounds = f"{each(r['steps_per_s'])} on {each(r['cores'], '.2f')}"
        rows.append(["One shard taking in Pong", found, rounds])
    if r := results.get("replay_sampling"):
        found = f"{median(r['items_per_s']):,.0f} items/s"
        rows.append(["Sample 512 Pong transitions, and update them", found, each(r["items_per_s"])])
    if r := results.get("scaling"):
        rates = list(zip(*r["rounds"], strict=True))
        shares = [median(these) / median(rates[0]) / count for count, these in zip(_RUNNERS, rates, strict=True)]
        rounds = "; ".join(map(each, rates)) + " steps/s"
        rows.append([f"{each(_RUNNERS)} runners that sleep 10 ms a step", f"{each(shares, '.0%')} of linear", rounds])
    if r := results.get("start_up"):
        ours, init, script = (median(r[side]) for side in ("rlpipe", "init", "script"))
        found = f"{ours / init:.2f} times a call of `ray.init()`, {ours / script:.2f} times a script with only that"
        rounds = (
            f"{each(r['rlpipe'], '.1f')} s; the call {each(r['init'], '.1f')}; the script {each(r['script'], '.1f')}"
        )
        rows.append(["From `rlpipe` to the first env step", found, rounds])
    replace_table("performance.md", "parts", rows)
