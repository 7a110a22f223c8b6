"""Checks an algorithm's columns, critic, optimisers and schedules before a run, so that mistakes show up early."""

import math

import numpy as np
import torch
from torch import nn

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import Algorithm, BaseAlgorithm
from rlpipe.algorithms.modules import make_module
from rlpipe.learning.optimizers import Optimizers
from rlpipe.networks.moments import Moments
from rlpipe.spec.errors import ConfigError, describe, warn
from rlpipe.spec.fragment import Column
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import STATE, Observation, ObsPart

_TRIAL_BATCH = 3
# The check that an actor ignores the critic's inputs uses at most this many observations. It uses fewer if they would
# hold more than this many numbers in all.
_LEAK_BATCH, _LEAK_NUMBERS = 64, 2**20
_DISTRIBUTION = ("output", "log_std", "mean", "std")  # the extras that PPO and SAC draw their actions from
_RUNNERS_OWN = ("action", "reward", "terminated", "final", "episode_step", "state", "prev_action", "prev_reward")


def check_training(algorithm: BaseAlgorithm, module: nn.Module) -> None:
    if isinstance(algorithm, Algorithm):
        _check_columns(algorithm)
        _check_critic_only_parts(algorithm)
        Optimizers(algorithm, module).check()
        _warn_of_frozen_schedules(algorithm)


def has_use_for_state(algorithm: BaseAlgorithm) -> bool:
    """Whether the algorithm's values depend on a game's global state, while its actions do not."""
    try:
        return _dependence(algorithm)[STATE] == (False, True)
    except Exception:  # a module of the user's own may not expect that part
        return False


def _dependence(algorithm: BaseAlgorithm) -> dict[str, tuple[bool, bool]]:
    """For each part that only critics may read: whether the actions depend on it, and whether the values do."""
    spec, rng, found = algorithm.spec, np.random.default_rng(0), {}
    count = min(_LEAK_BATCH, max(_TRIAL_BATCH, _LEAK_NUMBERS // sum(math.prod(part.shape) for part in spec.parts)))
    module, obs = _stirred_module(algorithm), {part.name: _random(part, count, rng) for part in spec.parts}
    *acting, value = _outcomes(algorithm, module, obs)
    for part in spec.critic_only_parts:
        *changed, changed_value = _outcomes(algorithm, module, obs | {part.name: _random(part, count, rng)})
        acts_alike = all(np.array_equal(a, b, equal_nan=True) for a, b in zip(acting, changed, strict=True))
        found[part.name] = not acts_alike, not np.array_equal(value, changed_value)
    return found


def _check_critic_only_parts(algorithm: Algorithm) -> None:
    """Raise if the actions depend on a part that only critics may read, and warn if the values ignore such a part.

    An actor that reads one would train well, and then act badly once it is deployed without that part.
    """
    name = type(algorithm).__name__
    for part, (moves_actions, moves_values) in (
        _dependence(algorithm).items() if algorithm.spec.critic_only_parts else ()
    ):
        what, opt_out = (
            ("the game's global state", "set env.global_state=false")
            if part == STATE
            else (part, "take it out of network.critic_only")
        )
        if moves_actions:
            raise ConfigError(
                f"{name}'s actions depend on {what}, which only a critic may read.\n"
                f"Build the actor with rlpipe.make_network(self.spec, self.network), or {opt_out}."
            )
        if not moves_values:
            warn(
                f"{name}'s value does not depend on {what}. Build the critic with "
                "rlpipe.make_network(self.spec, self.network, critic=True), from a network that reads all its parts"
            )


@torch.no_grad()
def _stirred_module(algorithm: BaseAlgorithm) -> nn.Module:
    """Build a module with no all-zero weights and no empty reward statistics, since those could hide a dependence."""
    module, generator = make_module(algorithm), torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.ndim > 1 and not parameter.any():
            parameter.normal_(std=0.1, generator=generator)
    for layer in module.modules():
        if isinstance(layer, Moments) and layer.is_of_rewards:
            layer.update(torch.tensor([-1.0, 1.0]), Group())
    return module


def _random(part: ObsPart, count: int, rng: np.random.Generator) -> np.ndarray:  # [count, *shape]
    shape = (count, *part.shape)
    if part.kind == "discrete":
        return part.blank(count) + rng.integers(part.sizes, size=shape)
    if part.dtype == "uint8":
        return rng.integers(256 if any(part.shift) else 2, size=shape).astype(np.uint8)
    return (part.shift + rng.uniform(-1, 1, shape) / part.scale).astype(part.dtype)


def _outcomes(algorithm: BaseAlgorithm, module: nn.Module, obs: Observation) -> list[np.ndarray]:
    """The greedy actions, the parameters of their distribution, the recurrent states and the values, in that order."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        decision = Agent(algorithm, len(next(iter(obs.values()))), module=module).decide(obs)
    distribution = [decision.extras[name] for name in _DISTRIBUTION if name in decision.extras]
    return [decision.action, *distribution, decision.state.numpy(), decision.value]


def _warn_of_frozen_schedules(algorithm: Algorithm) -> None:
    """Warn if `make_module` reads a scheduled setting, since the module would probably keep the initial value.

    We find that out by removing the setting, and seeing whether the module can still be built.
    """
    settings = vars(algorithm.settings)
    for name in algorithm.run_clock.scheduled:
        value = settings.pop(name)
        try:
            make_module(algorithm)
        except AttributeError:
            warn(
                f"{type(algorithm).__name__}.make_module reads algorithm.{name}, and what it builds from that will "
                "not follow the schedule. Read the setting where it is used"
            )
        finally:
            settings[name] = value


def _check_columns(algorithm: Algorithm) -> None:
    columns, name = algorithm.extra_columns(), type(algorithm).__name__
    if not columns:
        return
    decision = Agent(algorithm, _TRIAL_BATCH).decide({p.name: p.blank(_TRIAL_BATCH) for p in algorithm.spec.parts})
    try:
        _, notes = algorithm.explore(decision, np.linspace(0, 1, _TRIAL_BATCH), np.random.default_rng(0))
    except Exception as error:
        raise ConfigError(f"{name}.explore raised {describe(error)} on {_TRIAL_BATCH} observations.") from error
    for key, column in columns.items():
        if not isinstance(column, Column) or key in _RUNNERS_OWN:
            raise ConfigError(
                f"{name}'s column {key} is not allowed.\n"
                f"Declare it as rlpipe.Column(shape, dtype), and name it other than {', '.join(_RUNNERS_OWN)}."
            )
        if key not in notes:
            raise ConfigError(f"{name} declares the column {key}, and its `explore` gives no such note.\nAdd it there.")
        note, expected = np.asarray(notes[key]), column.zeros(_TRIAL_BATCH)
        if note.shape != expected.shape or not np.can_cast(note.dtype, expected.dtype, "same_kind"):
            raise ConfigError(
                f"{name}.explore gave {key} as {note.dtype} {list(note.shape)} for {_TRIAL_BATCH} observations.\n"
                f"Its column expects {expected.dtype} {list(expected.shape)}."
            )
