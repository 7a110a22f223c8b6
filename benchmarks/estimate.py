"""`rlpipe estimate` beside true values: by dynamic programming on Taxi and FrozenLake, and by simulation on Pendulum.

Each log is written as a CSV file and imported, and each policy is saved as a run, so the commands are the user's.
The policies are written by hand, so that their values lie well apart.
"""

import argparse
import contextlib
import dataclasses
import importlib
import io
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from common import job_of, load, replace_table, save
from torch import Tensor, nn

import rlpipe
from rlpipe.algorithms.base import BaseAlgorithm, Settings
from rlpipe.spec.job import Job
from rlpipe.spec.reports import Counters, Snapshot
from rlpipe.store.checkpoints import CheckpointWriter

GAMMA, SEEDS = 0.99, (0, 1)
TABLES = {"taxi": "Taxi-v3", "frozen_lake": "FrozenLake-v1"}
TABLE_ROWS, LOGGED_EPSILON, EPSILONS = 100_000, 0.3, (0, 0.02, 0.2)
PENDULUM_EPISODES, LOGGED_TORQUE, LOGGED_NOISE = 250, 0.6, 0.5
# The share of the greatest torque with which each swings up, and the sign with which it then balances.
PENDULUM_POLICIES = [(1, 1), (0.35, 1), (0.2, 1), (0.1, 1), (0.05, 1), (-1, -1)]

Result = dict[str, Any]


class ByHand(BaseAlgorithm[Settings, nn.Module]):
    """Its one array holds the action in each state, or the two numbers of `swing_up`."""

    def make_module(self) -> nn.Module:
        return nn.ParameterDict({"numbers": torch.zeros(sum(self.spec.parts[0].sizes) or 2)})

    def decide(self, module: Any, inputs: rlpipe.Inputs) -> rlpipe.Decision[Tensor]:
        obs, numbers = inputs.obs["obs"], module["numbers"]
        action = swing_up(obs, *numbers.tolist()) if obs.is_floating_point() else numbers[obs[:, 0]].long()
        return rlpipe.Decision(action, torch.zeros(len(obs)), inputs.state)


def command(name: str, *arguments: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        importlib.import_module(f"rlpipe.cli.commands.{name}").main(list(map(str, arguments)))
    return output.getvalue()


def import_rows(rows: Any, observed: list[str], *options: str) -> None:
    header = ",".join(["Episode", *observed, "Action", "Reward", "End"])
    np.savetxt("log.csv", rows, "%.8g", ",", header=header, comments="")
    columns = "--episode", "Episode", "--action", "Action", "--reward", "Reward", "--terminated", "End"
    command("import", "log.csv", "--out", "logs", "--observation", *observed, *columns, *options)


def estimated(job: Job, numbers: Any, epsilon: float = 0) -> Result:
    run_dir = tempfile.mkdtemp(dir=".")
    algorithm = {"_target_": f"{__name__}.ByHand", "lr": 1.0, "gamma": GAMMA, "batch_size": 1}
    evaluation = job.config.evaluation.model_copy(update={"epsilon": float(epsilon)})
    config = job.config.model_copy(update={"run_dir": run_dir, "algorithm": algorithm, "evaluation": evaluation})
    snapshot = Snapshot(Counters(), {"numbers": np.float32(numbers)})
    CheckpointWriter(dataclasses.replace(job, config=config)).save_best(snapshot)
    start = time.process_time()
    found = json.loads(command("estimate", run_dir, "--data", "logs", "--json", "--trust"))
    return found | {"cpu_s": time.process_time() - start}


def on_table(task: str, seed: int) -> Iterator[Result]:
    env, rng = gymnasium.make(TABLES[task]), np.random.default_rng(seed)
    model: Any = env.unwrapped
    states, actions = model.observation_space.n, model.action_space.n
    moves, reward = np.zeros((states, actions, states)), np.zeros((states, actions))
    for state, action in np.ndindex(states, actions):
        for chance, after, paid, is_end in model.P[state][action]:
            moves[state, action, after] += chance * (not is_end)
            reward[state, action] += chance * paid

    def values(greedy: np.ndarray, epsilon: float) -> np.ndarray:  # [states]
        policy = (1 - epsilon) * np.eye(actions)[greedy] + epsilon / actions
        return np.linalg.solve(
            np.eye(states) - GAMMA * np.einsum("sa,sat->st", policy, moves), (policy * reward).sum(1)
        )

    best = np.zeros(states, int)
    for _ in range(30):  # policy iteration
        best = (reward + GAMMA * moves @ values(best, 0)).round(9).argmax(1)

    rows, episode = [], 0
    while len(rows) < TABLE_ROWS:
        (state, _), is_end, is_cut = env.reset(seed=int(rng.integers(2**31))), False, False
        while not (is_end or is_cut):
            action = rng.integers(actions) if rng.random() < LOGGED_EPSILON else best[state]
            after, paid, is_end, is_cut, _ = env.step(action)
            rows.append((episode, state, action, paid, is_end))
            state = after
        rows += [(episode, state, 0, 0, False)] * (not is_end)
        episode += 1
    import_rows(rows, ["State"], "--discrete", "--categories", f"State={states}")
    job, start = job_of(["env=gym", f"env.id={TABLES[task]}"]), model.initial_state_distrib
    for epsilon in EPSILONS:
        truths = {"true": start @ values(best, epsilon), "true_logged": start @ values(best, LOGGED_EPSILON)}
        yield {"policy": f"optimal, with ε = {epsilon}"} | truths | estimated(job, best, epsilon)


def swing_up(obs: Tensor, torque: float, sign: float) -> Tensor:  # [B, 3] -> [B, 1], from -1 to 1
    cos, sin, speed = obs.T
    pump = (-0.2 * speed * (speed**2 / 2 + 15 * (cos - 1))).clamp(-abs(torque), abs(torque))
    return sign * torch.where(cos > 0.85, -5 * torch.atan2(sin, cos) - speed, pump).clamp(-1, 1)[:, None]


def swing(obs: Tensor, steps: int, torque: float, sign: float, noise: float = 0) -> Tensor:
    """Pendulum-v1's equations for a batch, which has no time limit. Returns rows [B, steps, 5]."""
    rows = []
    for _ in range(steps):
        u = 2 * (swing_up(obs, torque, sign)[:, 0] + noise * torch.randn(len(obs))).clamp(-1, 1)
        angle, speed = torch.atan2(obs[:, 1], obs[:, 0]), obs[:, 2]
        rows.append(torch.column_stack([obs, u, -(angle**2 + 0.1 * speed**2 + 0.001 * u**2)]))
        speed = (speed + 0.05 * (15 * angle.sin() + 3 * u)).clamp(-8, 8)
        obs = torch.column_stack([(angle + 0.05 * speed).cos(), (angle + 0.05 * speed).sin(), speed])
    return torch.stack(rows, 1)


def on_pendulum(task: str, seed: int) -> Iterator[Result]:
    torch.manual_seed(seed)
    env = gymnasium.make("Pendulum-v1")
    first = torch.tensor(np.array([env.reset(seed=1000 * seed + i)[0] for i in range(PENDULUM_EPISODES)]))
    logs = swing(first, 201, LOGGED_TORQUE, 1, LOGGED_NOISE).numpy()
    after, paid, *_ = env.step(logs[-1, 0, 3:4])
    assert np.allclose([*after, paid], [*logs[-1, 1, :3], logs[-1, 0, 4]], atol=1e-4), "these are not its equations"
    episode = np.arange(len(logs)).repeat(logs.shape[1])
    import_rows(np.column_stack([episode, logs.reshape(-1, 5), 0 * episode]), ["Cos", "Sin", "Speed"])

    def true_value(*policy: float) -> float:
        return float((swing(first, 1000, *policy)[..., 4] @ GAMMA ** torch.arange(1000)).mean())

    job, true_logged = job_of(["algorithm=sac", "env=pendulum"]), true_value(LOGGED_TORQUE, 1, LOGGED_NOISE)
    for torque, sign in PENDULUM_POLICIES:
        name = f"swings up with {torque:.0%} of the torque" if sign > 0 else "does the opposite"
        yield {"policy": name, "true": true_value(torque, sign), "true_logged": true_logged} | estimated(
            job, [torque, sign]
        )


def write_table(results: dict[str, list[list[Result]]]) -> None:
    rows = [["Task", "Policy", "True value", "Estimate", "95% interval", "Coverage"]]
    for task, seeds in results.items():
        name = TABLES.get(task, "Pendulum-v1")

        def cells(found: Any, *keys: str, digits: int = 0 if task == "pendulum" else 2 if task == "taxi" else 3) -> str:
            return "; ".join(dict.fromkeys(" to ".join(f"{each[key]:z,.{digits}f}" for key in keys) for each in found))

        for found in zip(*seeds, strict=True):
            coverage = "; ".join(f"{each['coverage']:.0%}" + ", warns" * bool(each["warnings"]) for each in found)
            numbers = cells(found, "true"), cells(found, "value"), cells(found, "low", "high")
            rows.append([name, found[0]["policy"], *numbers, coverage])
        numbers = cells(found, "true_logged"), cells(found, "logged_value"), cells(found, "logged_low", "logged_high")
        rows.append([name, "the logged controller", *numbers, ""])
    replace_table("estimate.md", "estimates", rows)


def verdict(task: str, found: list[Result]) -> str:
    if task in TABLES:
        error = max(abs(each["value"] / each["true"] - 1) for each in found)
        return f"the largest error is {error:.1%}; the target is 10%"
    *covered, outside = found
    is_ranked = len({tuple(np.argsort([each[key] for each in covered])) for key in ("true", "value")}) == 1
    return f"ranked correctly: {is_ranked}; warns for the last: {'leaves the data' in str(outside['warnings'])}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=[*TABLES, "pendulum"], default=[*TABLES, "pendulum"])
    torch.set_num_threads(1)
    results = (load("estimate") or {}).get("tasks", {})
    for task in parser.parse_args().tasks:
        results[task] = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(Path(folder)):
                results[task].append(list((on_table if task in TABLES else on_pendulum)(task, seed)))
            print(f"{task}, seed {seed}: {verdict(task, results[task][-1])}", flush=True)
        save("estimate", {"tasks": results})
    write_table(results)
