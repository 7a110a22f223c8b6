"""Recurrent cores whose whole state is one vector, so that it can be stored and masked like any array."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from rlpipe.networks.layers import evaluating
from rlpipe.spec.errors import ConfigError, describe
from rlpipe.spec.opt_in import OptIn
from rlpipe.spec.targets import as_target, import_subclass

_TRIAL_STEPS, _TRIAL_BATCH = 2, 3


def _known(choice: Any) -> Any:
    if choice not in ("lstm", "gru", "lru") and not (isinstance(choice, Mapping) and "_target_" in choice):
        raise ValueError("it should be lstm, gru, lru, or {_target_: module.Class} for a subclass of rlpipe.Core")
    return choice


CoreChoice = Annotated[Literal["lstm", "gru", "lru"] | dict[str, Any], BeforeValidator(_known)]


class Core(OptIn, nn.Module):
    """A memory over time, between a network's features and its heads.

    `algorithm.core={_target_: module.Class, ...}` builds it as `(inputs, size, **others)`: the number of features at
    each step, `algorithm.core_size`, and the mapping's other keys. An episode starts from a state of zeros.

    Attributes:
        state_size: The floats in one environment's state. A subclass must set it.
        traceable: Set it to True if `forward` always calls the same operators, whatever values its tensors hold, so
            that it may be recorded and replayed. Subclasses do not inherit it.
    """

    state_size: int

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs `[T, B, size]`, and the state `[B, state_size]` after the last step.

        Args:
            x: `[T, B, inputs]`. Runners pass one step at a time, and learners whole sequences.
            state: `[B, state_size]`, from before the first step.
        """
        raise NotImplementedError

    def unroll(self, x: Tensor, state: Tensor, first: Tensor) -> Tensor:  # [T, B, F], [B, S], [T, B] -> [T, B, size]
        """The outputs for sequences that may span several episodes. The state is zeroed before each `first` row."""
        outputs = []
        for step, starts in zip(x.split(1), first[..., None].unbind(), strict=True):
            output, state = self(step, state.masked_fill(starts, 0))
            outputs.append(output)
        return torch.cat(outputs)

    @torch.no_grad()
    def burn_in(self, x: Tensor, state: Tensor, blank_rows: Tensor) -> Tensor:  # [T, B, F], [B, S], [B] -> [B, S]
        """The state after `x`, skipping each sequence's leading blank rows.

        It calls the same operators whatever `blank_rows` holds, so it can be recorded.
        """
        begun = blank_rows.unsqueeze(1) <= torch.arange(len(x), device=x.device).view(-1, 1, 1)  # [T, B, 1]
        for t in range(len(x)):
            state = torch.where(begun[t], self(x[t : t + 1], state)[1], state)
        return state


class GRU(Core):
    traceable = True

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.rnn, self.state_size = nn.GRU(inputs, size), size

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, hidden = self.rnn(x, state.unsqueeze(0))
        return output, hidden[0]


class LSTM(Core):
    traceable = True

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.rnn, self.state_size = nn.LSTM(inputs, size), 2 * size
        with torch.no_grad():  # an open forget gate lets early gradients reach far back
            self.get_parameter("rnn.bias_hh_l0")[size : 2 * size] += 1

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = state.chunk(2, -1)
        if len(x) == 1:  # the fused kernel repacks its weights at every call, which does not pay for a single step
            hidden, cell = torch.lstm_cell(x[0], (hidden, cell), *self.rnn.all_weights[0])
            return hidden.unsqueeze(0), torch.cat([hidden, cell], -1)
        output, (hidden, cell) = self.rnn(x, (hidden.unsqueeze(0).contiguous(), cell.unsqueeze(0).contiguous()))
        return output, torch.cat([hidden[0], cell[0]], -1)


def make_core(choice: CoreChoice, inputs: int, size: int) -> Core:
    if isinstance(choice, str):
        from rlpipe.networks.lru import LRU  # late, since it extends Core

        return {"lstm": LSTM, "gru": GRU, "lru": LRU}[choice](inputs, size)
    options = dict(choice)
    name = as_target(options.pop("_target_"))
    kind = import_subclass("algorithm.core._target_", name, Core, "Core")
    try:
        core = kind(inputs, size, **options)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), evaluating(core):
            fault = _fault_of(core, inputs, size)
    except Exception as error:
        raise ConfigError(
            f"the core {name} raised {describe(error)}.\nIt is built as (inputs, size, **others), sets "
            "self.state_size, and is given x [T, B, inputs] and state [B, state_size]."
        ) from error
    if fault:
        raise ConfigError(f"the core {name} {fault}")
    return core


def _fault_of(core: Core, inputs: int, size: int) -> str | None:
    x, state = torch.randn(_TRIAL_STEPS, _TRIAL_BATCH, inputs), torch.zeros(_TRIAL_BATCH, core.state_size)
    output, last = core(x, state.clone())
    found, expected = [list(output.shape), list(last.shape)], [[*x.shape[:2], size], list(state.shape)]
    if found != expected:
        return f"returned outputs and a state of shapes {found} for x {list(x.shape)}.\nExpected {expected}."
    # Runners call the core one step at a time, and learners on whole sequences. If the results differed, the learner
    # would train on values that no runner ever saw.
    for step in x:
        stepped, state = core(step[None], state)
    if not all(torch.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in [(stepped[0], output[-1]), (state, last)]):
        return "gives other results step by step than for a whole sequence.\nKeep all of its memory in the state."
    return None
