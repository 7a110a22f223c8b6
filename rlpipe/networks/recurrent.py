"""An LSTM or GRU whose whole state is one vector, so that it can be stored and masked like any array."""

from typing import Literal

import torch
from torch import Tensor, nn

Kind = Literal["lstm", "gru"]


def state_size(kind: Kind, size: int) -> int:
    return 2 * size if kind == "lstm" else size


class Core(nn.Module):
    def __init__(self, kind: Kind, inputs: int, size: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, size) if kind == "lstm" else nn.GRU(inputs, size)
        if kind == "lstm":
            with torch.no_grad():  # an open forget gate lets early gradients reach far back
                self.get_parameter("rnn.bias_hh_l0")[size : 2 * size] += 1

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:  # [T, B, F], [B, S] -> [T, B, H], [B, S]
        if isinstance(self.rnn, nn.GRU):
            output, hidden = self.rnn(x, state.unsqueeze(0))
            return output, hidden[0]
        hidden, cell = state.chunk(2, -1)
        if len(x) == 1:  # the fused kernel repacks its weights at every call, which one step cannot repay
            hidden, cell = torch.lstm_cell(x[0], (hidden, cell), *self.rnn.all_weights[0])
            return hidden.unsqueeze(0), torch.cat([hidden, cell], -1)
        output, (hidden, cell) = self.rnn(x, (hidden.unsqueeze(0).contiguous(), cell.unsqueeze(0).contiguous()))
        return output, torch.cat([hidden[0], cell[0]], -1)

    @torch.no_grad()
    def burn_in(self, x: Tensor, state: Tensor, blank_rows: Tensor) -> Tensor:  # [T, B, F], [B, S], [B] -> [B, S]
        """The state after `x`, skipping each sequence's leading blank rows.

        The kernels are the same whatever `blank_rows` holds, so they can be recorded.
        """
        begun = blank_rows.unsqueeze(1) <= torch.arange(len(x), device=x.device).view(-1, 1, 1)  # [T, B, 1]
        for t in range(len(x)):
            state = torch.where(begun[t], self(x[t : t + 1], state)[1], state)
        return state
