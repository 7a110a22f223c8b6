"""The fused recurrent cells that torch calls on any device but the CPU, and so has no CPU kernels for."""

import torch


def lstm(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):  # [B, 4H] twice, [B, H], [4H] twice
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    next_cell = keep * cell + admit * new
    return show * next_cell.tanh(), next_cell, torch.cat([admit, keep, new, show], 1)


def lstm_backward(hidden_grad, cell_grad, cell, next_cell, saved, has_bias):  # [B, H] each, and saved [B, 4H]
    admit, keep, new, show = saved.chunk(4, 1)
    squashed = next_cell.tanh()
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    cell_grad = hidden_grad * show * (1 - squashed**2) + (0 if cell_grad is None else cell_grad)
    grads = [
        cell_grad * new * admit * (1 - admit),
        cell_grad * cell * keep * (1 - keep),
        cell_grad * admit * (1 - new**2),
        hidden_grad * squashed * show * (1 - show),
    ]
    gates_grad = torch.cat(grads, 1)
    return gates_grad, cell_grad * keep, gates_grad.sum(0)


def gru(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):  # [B, 3H] twice, [B, H], [3H] twice
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    input_reset, input_keep, input_new = input_gates.chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = hidden_gates.chunk(3, 1)
    reset, keep = (input_reset + hidden_reset).sigmoid(), (input_keep + hidden_keep).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hidden_new], 1)


def gru_backward(grad, saved, has_bias):  # [B, H], [B, 5H]
    reset, keep, new, hidden, hidden_new = saved.chunk(5, 1)
    keep_grad, new_grad = grad * (hidden - new) * keep * (1 - keep), grad * (1 - keep) * (1 - new**2)
    reset_grad = new_grad * hidden_new * reset * (1 - reset)
    input_grad = torch.cat([reset_grad, keep_grad, new_grad], 1)
    hidden_grad = torch.cat([reset_grad, keep_grad, new_grad * reset], 1)
    return input_grad, hidden_grad, grad * keep, input_grad.sum(0), hidden_grad.sum(0)


KERNELS = {
    "_thnn_fused_lstm_cell": lstm,
    "_thnn_fused_lstm_cell_backward_impl": lstm_backward,
    "_thnn_fused_gru_cell": gru,
    "_thnn_fused_gru_cell_backward": gru_backward,
}
