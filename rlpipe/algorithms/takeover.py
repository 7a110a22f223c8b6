"""Initialises a module with the compatible weights of an earlier run, even one of another algorithm or network.

Weights are matched by their names and shapes. No class that the earlier run's config names is ever built.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import nn

from rlpipe.algorithms.modules import get_weights
from rlpipe.networks.scaling import Standardised, passed_on_scaled
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.spaces import EnvSpec

# The parts of a module that evaluate or model a policy, and that do not affect the module's actions.
CRITICS = ("critic", "twin", "value", "value_encoder", "state_value", "behaviour")
_NOT_OF_THE_GREEDY_POLICY = (*CRITICS, "log_std", "temperature", "returns", "advantages", "reward_head")
_OF_THE_REWARDS = ("reward_unit", "has_unit", "reward_limit")
_HEADS = ("policy", "head.output0")  # in both, the first rows give the actions' logits, values or means
_SCALER = re.compile(r"(encoder\.(branches|obs_scalers)\.(\d+)(\.numbers)?)\.seen")
_STATISTICS = ("shift", "scale", "seen")
_LOG_STD_RANGE = math.log(0.2), math.log(0.5)  # the range of log_std with which a copied policy begins to explore


@dataclass(frozen=True)
class Takeover:
    """The result of `take_over`. The lists name parts of a module by their shortest unambiguous prefixes."""

    weights: Arrays  # all of the new module's weights, whether copied or fresh
    taken: list[str]
    new: list[str]
    left: list[str]  # the parts of the earlier run's module that were not used
    keeps_policy: bool  # true if the greedy actions are computed from the same weights as in the earlier run


def take_over(module: nn.Module, spec: EnvSpec, saved: Arrays, saved_spec: EnvSpec, widens: bool) -> Takeover:
    """Copy the saved weights that suit `module`. A layer is copied whole or not at all.

    With `widens`, the saved `log_std` is clipped to a range that suits exploration.
    """
    fresh = get_weights(module)
    same_actions = (spec.actions.choices, spec.actions.n) == (saved_spec.actions.choices, saved_spec.actions.n)
    usable = {name: x for name, x in saved.items() if same_actions or not _is_in(name, (*_HEADS, "log_std"))}
    theirs = _layers(usable)
    found = {n: usable[n] for layer, shapes in _layers(fresh).items() if theirs.get(layer) == shapes for n in shapes}
    used = set(found)
    if widens and "log_std" in found:
        found["log_std"] = found["log_std"].clip(*_LOG_STD_RANGE)
    for ours, head in _other_head(fresh, usable, spec.actions.n):
        found |= _head(ours, head, fresh, usable, spec)
        used |= {name for name in usable if _is_in(name, (head, "log_std"))}
    sources = _scalers(saved, saved_spec)
    for name, scaler in module.named_modules():
        source = sources.get(scaler.part.name) if isinstance(scaler, Standardised) else None
        if source and f"{name}.seen" not in found and saved[f"{source}.seen"].shape == fresh[f"{name}.seen"].shape:
            found |= {f"{name}.{key}": saved[f"{source}.{key}"] for key in _STATISTICS}
            used |= {f"{source}.{key}" for key in _STATISTICS}
    new, left = ([name for name in each if name not in done] for each, done in ((fresh, found), (saved, used)))
    keeps_policy = all(_is_in(name, _NOT_OF_THE_GREEDY_POLICY + _OF_THE_REWARDS) for name in new + left)
    weights = fresh | {name: array.astype(fresh[name].dtype) for name, array in found.items()}
    # A new critic's scaler gets the saved policy's statistics, but the critic is still reported as new.
    copied = {name for name in found.keys() - used if name.endswith(_STATISTICS) and _is_in(name, CRITICS)}
    own = [name for name in fresh if name not in copied]
    return Takeover(weights, _parts(set(found), own), _parts(set(new), own), _parts(set(left), saved), keeps_policy)


def _is_in(name: str, parts: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{part}.") for part in parts)


def _layers(weights: Arrays) -> dict[str, dict[str, tuple[int, ...]]]:
    """The shapes of each layer's arrays. An array that belongs to the module itself is a layer of its own."""
    layers: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, array in weights.items():
        layers[name.rpartition(".")[0] or name][name] = array.shape
    return layers


def _other_head(fresh: Arrays, saved: Arrays, outputs: int) -> list[tuple[str, str]]:
    """The names of our head and the saved head, if their input sizes match but their names or extra rows differ."""
    ours, theirs = ([head for head in _HEADS if f"{head}.bias" in each] for each in (fresh, saved))
    if not (ours and theirs):
        return []
    own, other = fresh[f"{ours[0]}.weight"].shape, saved[f"{theirs[0]}.weight"].shape
    fits = own[1:] == other[1:] and min(own[0], other[0]) >= outputs
    return [(ours[0], theirs[0])] if fits and (ours[0], own) != (theirs[0], other) else []


def _head(ours: str, source: str, fresh: Arrays, saved: Arrays, spec: EnvSpec) -> Arrays:
    """Copy the rows for the actions from the saved head into ours.

    Our head's extra rows give either a dueling head's state value, which starts at 0, or SAC's log standard deviations,
    which start independent of the state.
    """
    weight, bias, count = np.zeros_like(fresh[f"{ours}.weight"]), np.zeros_like(fresh[f"{ours}.bias"]), spec.actions.n
    weight[:count], bias[:count] = saved[f"{source}.weight"][:count], saved[f"{source}.bias"][:count]
    if not spec.actions.choices and len(bias) == 2 * count:
        bias[count:] = np.clip(saved.get("log_std", -math.inf), *_LOG_STD_RANGE)
    return {f"{ours}.weight": weight, f"{ours}.bias": bias}


def _scalers(saved: Arrays, spec: EnvSpec) -> dict[str, str]:
    """The name of the saved policy's scaler for each part of the observations."""
    parts = {"branches": list(spec.for_actor().parts), "obs_scalers": passed_on_scaled(spec.for_actor())}
    matches = [match for match in map(_SCALER.fullmatch, saved) if match and int(match[3]) < len(parts[match[2]])]
    return {parts[match[2]][int(match[3])].name: match[1] for match in matches}


def _parts(chosen: set[str], names: Iterable[str]) -> list[str]:
    """The shortest name prefixes that cover the `chosen` names, and none of the other `names`."""
    names = [name for name in names if name not in _OF_THE_REWARDS]
    others, parts = [name for name in names if name not in chosen], []
    for name in filter(chosen.__contains__, names):
        prefixes = (".".join(name.split(".")[: depth + 1]) for depth in range(name.count(".") + 1))
        parts.append(next(each for each in prefixes if not any(_is_in(other, [each]) for other in others)))
    return list(dict.fromkeys(parts))
