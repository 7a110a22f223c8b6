"""Tries an algorithm's columns, optimisers and schedules out, so that a mistake in them costs no run."""

import numpy as np
from torch import nn

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import Algorithm, BaseAlgorithm
from rlpipe.algorithms.modules import make_module
from rlpipe.learning.optimizers import Optimizers
from rlpipe.spec.errors import ConfigError, describe, warn
from rlpipe.spec.fragment import Column

_TRIAL_BATCH = 3
_RUNNERS_OWN = ("action", "reward", "terminated", "final", "episode_step", "state", "prev_action", "prev_reward")


def check_training(algorithm: BaseAlgorithm, module: nn.Module) -> None:
    if isinstance(algorithm, Algorithm):
        _check_columns(algorithm)
        Optimizers(algorithm, module).check()
        _warn_of_frozen_schedules(algorithm)


def _warn_of_frozen_schedules(algorithm: Algorithm) -> None:
    """A module that cannot be built without a setting reads it then, and may never read it again."""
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
