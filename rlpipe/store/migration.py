"""Converts a checkpoint from format 1 to format 2 as it is read. No other code knows the older format.

The migrated policy acts as it did before. docs/run-folder.md lists the differences between the formats.
"""

import contextlib
import copy
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.spec.fragment import Arrays, under
from rlpipe.spec.plain import to_plain
from rlpipe.spec.spaces import EnvSpec

Config = dict[str, Any]

# What a key meant when a config of format 1 left it out.
_LEFT_OUT = {
    "env": {"action_mask": None, "factored_actions": False, "image_stacks": False},
    "network": {"normalize": False},
    "replay": {"device": "cpu"},
    "cluster": {"fit_to_env": False},
    "evaluation": {"stochastic": False, "env": {}},
}
_MOMENTS = "normalizer.moments."  # PPO's own statistics of the observations
_MOST_STEPS = 500_000
_LIMIT_IN_UNITS = 1e3  # the limit on rewards, in reward units; no recurring reward exceeded a tenth of it


def from_format_1(config: Config, spec: EnvSpec, arrays: Arrays, parts: list[dict[str, Any]]) -> None:
    """Migrate the config, the arrays and the learners' parts in place. `arrays` uses the names in the file."""
    fill_in(config)
    if config["network"].get("_target_"):
        config["network"]["normalize"] = False  # a user's network got raw observations
    if not _is_baseline(config):
        for prefix in _modules(arrays):
            weights = {name: arrays.pop(prefix + name) for name in under(prefix, arrays)}
            _move_moments(weights, config["network"], spec)
            _add_reward_buffers(weights)
            _limit_counts(weights)
            _add_levels(weights)
            arrays |= {prefix + name: array for name, array in weights.items()}
        _complete_learner(arrays)
    for part in parts:
        if "layout" in part:
            part.setdefault("largest_priority", 0.0)


def fill_in(config: Config) -> None:
    """Add the keys that a config of format 1 may lack. A config of format 2 has them all."""
    for section in _LEFT_OUT.keys() & config.keys():  # an export holds only the policy's sections
        config[section] = copy.deepcopy(_LEFT_OUT[section]) | config[section]
    if env_id := config.get("env", {}).get("id"):
        config["env"]["id"] = env_id.removeprefix("rlpipe.envs.cartpole:")  # that module has moved
    if config.get("env", {}).get("kind") == "pettingzoo" and not config["env"].get("self_play"):
        config["env"].setdefault("teams", [["*"]])  # all agents' returns were summed
    if "advantage_learning" in config["algorithm"]:  # Q-learning
        config["algorithm"].setdefault("normalize_rewards", False)
    if "core_size" in config["algorithm"]:
        config["algorithm"].setdefault("feed_reward", True)


def export_from_format_1(model_config: Config, weights: Arrays) -> tuple[Config, Arrays]:
    """Return the migrated config and weights of an RLlib export."""
    config, arrays = copy.deepcopy(model_config["config"]), {f"policy/{name}": x for name, x in weights.items()}
    from_format_1(config, EnvSpec.model_validate_json(model_config["spec"]), arrays, [])
    return model_config | {"config": config, "format_version": 2}, under("policy/", arrays)


def config_file_from_format_1(values: Config, migrated: Config) -> None:
    """Update the values of a run's config.yaml in place, to match the `migrated` config of its checkpoint.

    The user may have edited the file, so its other values are kept.
    """
    fill_in(values)
    values["network"]["normalize"] = migrated["network"]["normalize"]


def highest_evaluation(run_dir: Path) -> float:
    """Return the run's highest evaluation mean. It is used for a best checkpoint whose file has no mean."""
    highest = -math.inf
    with contextlib.suppress(FileNotFoundError), (run_dir / "evaluations.jsonl").open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                highest = max(highest, json.loads(line)["mean"])
    return highest


def _is_baseline(config: Config) -> bool:
    return config["algorithm"]["_target_"].startswith("rlpipe.interop.")


def _modules(arrays: Arrays) -> list[str]:
    """The prefix of each set of weights."""
    rivals = [name.removesuffix("elo") + "weights/" for name in under("pool/", arrays) if name.endswith("/elo")]
    prefixes = ["policy/", "learner/online/", "learner/target/", *(f"pool/{rival}" for rival in rivals)]
    return [prefix for prefix in prefixes if under(prefix, arrays)]


def _move_moments(weights: Arrays, network: Config, spec: EnvSpec) -> None:
    """Move PPO's observation statistics into its networks' scalers.

    In format 1, PPO standardised float vectors itself, before they reached the networks.
    """
    floats = [
        (index, part.name)
        for index, part in enumerate(spec.parts)
        if (part.kind, part.dtype) == ("vector", "float32") and part.name != spec.action_mask
    ]
    networks = ["encoder", *["value_encoder"] * all(part.kind != "image" for part in spec.parts)]
    for owner in [name.removesuffix(f"{_MOMENTS}0.mean") for name in weights if name.endswith(f"{_MOMENTS}0.mean")]:
        network["normalize"] = [name for _, name in floats]
        for number, (index, _) in enumerate(floats):
            mean, std, count = (weights.pop(f"{owner}{_MOMENTS}{number}.{name}") for name in ("mean", "std", "count"))
            seen = np.stack([np.full_like(mean, count), mean, std**2, mean - 3 * std, mean + 3 * std]) * (count > 0)
            scaler = f"obs_scalers.{number}" if network.get("_target_") else f"branches.{index}"
            for name, array in {"shift": mean, "scale": 1 / std, "seen": seen.astype(np.float64)}.items():
                weights |= {f"{owner}{each}.{scaler}.{name}": array.copy() for each in networks}


def _limit_counts(weights: Arrays) -> None:
    """Cap the scalers' counts. Format 1 counted every row or pixel read, but format 2 counts remembered env steps."""
    for name, seen in weights.items():
        if name.endswith(".seen") and seen.ndim == 2 and name.removesuffix("seen") + "scale" in weights:
            weights[name] = np.vstack([np.minimum(seen[0], _MOST_STEPS), seen[1:]])


def _add_reward_buffers(weights: Arrays) -> None:
    unit = weights["reward_unit"] if weights.get("has_unit") else 0
    weights["reward_limit"] = np.array(_LIMIT_IN_UNITS * unit, np.float32)
    for owner in [name.removesuffix("bandit.arms") for name in weights if name.endswith("bandit.arms")]:  # Agent57
        weights[f"{owner}reward_weight"] = np.array(min(weights[f"{owner}reward_unit"], 1), np.float32)
        weights[f"{owner}end_rate"] = np.zeros((), np.float32)


def _add_levels(weights: Arrays) -> None:
    """Add Agent57's statistics of observation noise, which format 1 lacks. They start with no noise detected."""
    for owner in [name.removesuffix("directions") for name in weights if name.endswith("cells.directions")]:
        zeros = np.zeros(len(weights[f"{owner}directions"]), np.float32)
        blank = {"centres": np.stack([zeros + 1e30] * 8), "count": zeros.astype(np.int64)}  # eight unused levels each
        blank |= {"tolerance": zeros, "damping": zeros.copy()}
        weights |= {f"{owner}levels.{name}": array for name, array in blank.items()}


def _complete_learner(arrays: Arrays) -> None:
    """Add what a state of format 1 may lack: the target network and the description of its optimiser.

    The target network was left out if it equalled the online network.
    """
    online = under("learner/online/", arrays)
    if not under("learner/target/", arrays):
        arrays |= {f"learner/target/{name}": array for name, array in online.items()}
    if online and "learner/optimizers.json" not in arrays:
        import torch  # imported here, since reading only a policy does not need torch

        state: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, array in under("learner/optimizer/", arrays).items():
            index, _, name = key.partition("/")
            state[int(index)][name] = torch.tensor(array)
        plain = to_plain({"optimizers": {"main": {"state": state}}, "schedulers": {}, "asked": {}}, {})
        arrays["learner/optimizers.json"] = np.frombuffer(json.dumps(plain).encode(), np.uint8)
