"""The linear recurrent unit (Orvieto et al., 2023), whose state is complex numbers that rotate and decay."""

import math

import torch
from torch import Tensor, nn

from rlpipe.networks.recurrent import Core
from rlpipe.ops.scan import linear_scan

_SHORTEST, _LONGEST = 4, 1000  # the range of the initial time constants: the steps in which the state decays to 1 / e


class LRU(Core):
    """`h = decay * h + gain * B x`, read out through one layer. The state interleaves real and imaginary parts."""

    traceable = True

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.state_size = 2 * size
        self.log_fading = nn.Parameter(-torch.empty(size).uniform_(math.log(_SHORTEST), math.log(_LONGEST)))
        # Units that rotate fast can tell one step from the next, which a task with a delay needs. Every fourth unit
        # starts without rotation, so that it can hold a cue or a count.
        self.turn = nn.Parameter(math.pi * torch.rand(size) * (torch.arange(size) % 4 > 0))
        self.write = nn.Linear(inputs, 2 * size, bias=False)
        self.read = nn.Sequential(nn.Linear(2 * size + inputs, size), nn.LayerNorm(size), nn.ReLU())

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[0] > 1:
            return self._read(x, self._states(state, self._decay().expand(len(x), 1, -1), self._drive(x)))
        # A single step is computed with real numbers, so that it can be exported to ONNX.
        real, imaginary = state.unflatten(-1, (-1, 2)).unbind(-1)  # [B, size] each
        cos, sin = self.turn.cos(), self.turn.sin()
        turned = torch.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], -1)
        return self._read(x, (self._radius()[:, None] * turned + self._drive(x)).flatten(-2))

    def unroll(self, x: Tensor, state: Tensor, first: Tensor) -> Tensor:
        return self._read(x, self._states(state, self._decay() * ~first[..., None], self._drive(x)))[0]

    @torch.no_grad()
    def burn_in(self, x: Tensor, state: Tensor, blank_rows: Tensor) -> Tensor:
        begun = blank_rows[:, None] <= torch.arange(len(x), device=x.device).view(-1, 1, 1)  # [T, B, 1]
        return self._states(state, self._decay().where(begun, 1), self._drive(x) * begun[..., None])[-1]

    def _radius(self) -> Tensor:  # [size]
        return (-self.log_fading.exp()).exp()

    def _decay(self) -> Tensor:  # complex [size]
        return torch.view_as_complex(self._radius()[:, None] * torch.stack([self.turn.cos(), self.turn.sin()], -1))

    def _drive(self, x: Tensor) -> Tensor:  # [T, B, inputs] -> [T, B, size, 2]
        """The input term `gain * B x`. The gain gives the state the same variance under white noise for any decay."""
        gain = (1 - self._radius().square()).clamp(min=1e-6).sqrt()
        return self.write(x).unflatten(-1, (-1, 2)) * gain[:, None]

    def _states(self, state: Tensor, decay: Tensor, drive: Tensor) -> Tensor:  # -> [T, B, state_size]
        before, drive = torch.view_as_complex(state.unflatten(-1, (-1, 2)).contiguous()), torch.view_as_complex(drive)
        drive = torch.cat([drive[:1] + decay[:1] * before, drive[1:]])
        return torch.view_as_real(linear_scan(decay, drive)).flatten(-2)

    def _read(self, x: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.read(torch.cat([states, x], -1)), states[-1]
