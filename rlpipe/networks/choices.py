"""Helpers for a network's outputs over discrete actions.

An action consists of one or more choices, and each choice selects one of several options. The network has one output
for each option, and the outputs of all choices are concatenated along the last axis.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rlpipe.ops.returns import pick
from rlpipe.spec.actions import Actions, DiscreteActions
from rlpipe.spec.spaces import EnvSpec

# The output for an option that an action mask rules out. It is finite, because 0 times infinity would be NaN.
FORBIDDEN = -1e30


def mask_of(spec: EnvSpec, obs: dict[str, Tensor]) -> Tensor | None:  # [..., options], true where allowed
    if not (parts := [obs[name] != 0 for name in spec.mask_names]):
        return None
    return opened(parts[0] if len(parts) == 1 else torch.cat(parts, -1), spec.actions.choices)


def opened(mask: Tensor, choices: Sequence[int]) -> Tensor:  # [..., options]
    """Return the mask, but with all options allowed in each choice that had none allowed.

    Such a choice can occur at the end of an episode. This keeps its value from becoming `FORBIDDEN`.
    """
    parts = mask.split(list(choices), -1)
    return torch.cat([part | ~part.any(-1, keepdim=True) for part in parts], -1)


def forbid(outputs: Tensor, mask: Tensor | None) -> Tensor:  # [..., options + others], [..., options]
    if mask is None:
        return outputs
    others = outputs.shape[-1] - mask.shape[-1]
    return outputs.masked_fill(F.pad(~mask, (0, others)) if others else ~mask, FORBIDDEN)


def as_vector(actions: Actions, action: Tensor) -> Tensor:  # [...] or [..., D] -> [..., actions.n]
    """Encode each choice as a one-hot vector, and append the continuous entries. A choice of -1 gives zeros."""
    if not actions.choices:
        return action
    action = action[..., None] if isinstance(actions, DiscreteActions) else action
    chosen = [action[..., k, None] == torch.arange(n, device=action.device) for k, n in enumerate(actions.choices)]
    numbers = [action[..., len(chosen) :]] if actions.num_continuous else []
    return torch.cat([*(each.float() for each in chosen), *numbers], -1)


def by_choice(outputs: Tensor, choices: Sequence[int]) -> Tensor:  # [..., options] -> [..., K, most options]
    """Reshape the outputs into one row for each choice.

    Shorter rows are padded with a value below `FORBIDDEN`, so that an argmax never selects the padding.
    """
    widest = max(choices)
    if min(choices) == widest:
        return outputs.unflatten(-1, (len(choices), widest))
    rows = outputs.split(list(choices), -1)
    return torch.stack([F.pad(row, (0, widest - row.shape[-1]), value=2 * FORBIDDEN) for row in rows], -2)


class ActionValues:
    """Computes action values and greedy actions from Q-values [..., options].

    If an action has several choices, its value is the mean Q-value of the chosen options (Seyde et al., 2023).
    """

    def __init__(self, actions: Actions) -> None:
        self._choices = None if isinstance(actions, DiscreteActions) else actions.choices

    def of(self, q: Tensor, action: Tensor) -> Tensor:  # [..., options], [...] or [..., K] -> [...]
        return pick(q, action) if self._choices is None else pick(by_choice(q, self._choices), action).mean(-1)

    def greedy(self, q: Tensor) -> Tensor:  # [...] or [..., K]
        return (q if self._choices is None else by_choice(q, self._choices)).argmax(-1)

    def best(self, q: Tensor) -> Tensor:  # [...]
        return q.amax(-1) if self._choices is None else by_choice(q, self._choices).amax(-1).mean(-1)
