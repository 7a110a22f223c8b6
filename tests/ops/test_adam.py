import copy

import torch

from rlpipe.ops.adam import Adam


def test_steps_equal_those_of_torchs_own_adam():
    torch.manual_seed(0)
    ours = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    theirs, before = copy.deepcopy(ours), ours.weight.detach().clone()
    optimizers = Adam(ours.parameters(), lr=0.01, eps=1e-3), torch.optim.Adam(theirs.parameters(), lr=0.01, eps=1e-3)
    for x in torch.randn(5, 2, 3, 4, 4):
        for module, optimizer in zip((ours, theirs), optimizers, strict=True):
            module.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(optimizers[0].state_dict()["state"], optimizers[1].state_dict()["state"])
    assert (ours.weight - before).abs().max() > 0.03
