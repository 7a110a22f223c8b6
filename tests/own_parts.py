"""Algorithms, networks and cores as users write them, on public names."""

import dataclasses
import itertools
import os
import random
import time

import numpy as np
import torch
from torch import nn

import rlpipe


class Weighed(rlpipe.ApexDQN):
    """Its loss is the usual one times `weight()`."""

    class settings_type(rlpipe.ApexDQN.settings_type):
        weight: float = 1.0

    traceable = True

    def weight(self, loss):
        return self.settings.weight

    def loss(self, module, target, batch, weights):
        loss = super().loss(module, target, batch, weights)
        weight = self.weight(loss)
        return dataclasses.replace(loss, total=weight * loss.total, metrics={"weight": weight})


class Quiet(Weighed):
    pass


class ByTheClock(Weighed):
    traceable = True

    def weight(self, loss):
        return 1 + self.run_clock.updates + self.run_clock.env_steps / 100


class ReadsAValue(Weighed):
    traceable = True

    def weight(self, loss):
        return 2.0 if loss.total > 1 else 1.0


class ReadsThroughNumPy(Weighed):
    traceable = True

    def weight(self, loss):
        return float(loss.priorities.numpy().max())


class BranchesOnTheClock(Weighed):
    traceable = True

    def weight(self, loss):
        return 2.0 if self.run_clock.updates > 20 else 1.0


class Selects(Weighed):
    traceable = True

    def weight(self, loss):
        return loss.priorities[loss.priorities >= loss.priorities.median()].mean()


class Counts(Weighed):
    traceable, calls = True, 0

    def weight(self, loss):
        self.calls += 1
        return 1.0 + (self.run_clock.updates > 20)


SEEN = []


class CountsInAGlobal(Weighed):
    traceable = True

    def weight(self, loss):
        SEEN.append(None)
        return 1.0


class _Helper:
    __slots__ = ("calls",)

    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return self.calls


def _closure():
    calls = 0

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


class CountsInAHelper(Weighed):
    """Its factor changes only after more calls than the checks make."""

    traceable = True

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.helper = self.make_helper()

    def make_helper(self):
        return itertools.count()

    def weight(self, loss):
        return 1.0 + ((self.helper() if callable(self.helper) else next(self.helper)) > 1000)


class CountsInAnObject(CountsInAHelper):
    traceable, make_helper = True, _Helper


class CountsInAClosure(CountsInAHelper):
    traceable, make_helper = True, staticmethod(_closure)


class CountsInAGenerator(CountsInAHelper):
    traceable = True

    def make_helper(self):
        yield from range(10**6)


class Draws(Weighed):
    traceable = True

    def weight(self, loss):
        return 1.0 + (random.random() > 1)


class ChangesBetweenUpdates(Weighed):
    traceable, factor = True, 1.0

    def weight(self, loss):
        return self.factor

    def update_target(self, module, target, updates):
        if updates == 21:
            self.factor = 3.0


UPDATES = {"so far": 0}


class Periodic(Weighed):
    traceable = True

    def weight(self, loss):
        return 1.0 + (UPDATES["so far"] % 4 == 0)

    def update_target(self, module, target, updates):
        UPDATES["so far"] = updates % 30


class ReadsOutside(Weighed):
    """Only a comparison can tell."""

    traceable = True

    def weight(self, loss):
        return float(os.environ.get("WEIGHT", 1))


class ReplacesMemory(rlpipe.ApexDQN):
    traceable = True

    def update_target(self, module, target, updates):
        for copy, parameter in zip(target.parameters(), module.parameters(), strict=True):
            copy.data = 0.5 * (copy.data + parameter.data)


class Normalising(rlpipe.Network):
    traceable, size = True, 8

    def __init__(self, spec):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(spec.parts[0].shape[0], 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2)
        )

    def forward(self, obs):
        return self.layers(obs["obs"])


class Unsworn(Normalising):
    pass


class Fickle(Normalising):
    traceable = True

    def forward(self, obs):
        return super().forward(obs) * (2 if obs["obs"].sum() > 0 else 1)


class Decaying(rlpipe.ApexDQN):
    def make_optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=self.settings.lr, momentum=0.9)

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9], 0.1)


class DecayingAdam(rlpipe.ApexDQN):
    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


class DecayingByHand(rlpipe.ApexDQN):
    def make_optimizer(self, parameters):
        optimizer = torch.optim.AdamW(parameters, lr=self.settings.lr)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
        return optimizer

    def update_target(self, module, target, updates):
        self.scheduler.step()


class TwoRates(rlpipe.ApexDQN):
    def make_optimizers(self, module):
        return {
            "encoder": torch.optim.RMSprop(module.encoder.parameters(), lr=self.settings.lr / 10),
            "head": torch.optim.Adam(module.head.parameters(), lr=self.settings.lr),
        }


class HeadAlone(rlpipe.ApexDQN):
    def make_optimizers(self, module):
        return {"head": torch.optim.Adam(module.head.parameters(), lr=self.settings.lr)}


class Keeping(rlpipe.ApexDQN):
    def make_optimizer(self, parameters):
        self.held = torch.optim.SGD(parameters, lr=self.settings.lr)
        return self.held


class Holding(Weighed):
    def make_module(self):
        module = super().make_module()
        module.settings = self.settings
        return module


class Baking(Weighed):
    def make_module(self):
        module = super().make_module()
        module.weight = self.settings.weight
        return module


class OwnRate(rlpipe.ApexDQN):
    def make_optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=0.01)


class Noting:
    """Notes each step's observation a second time, as a column."""

    def extra_columns(self):
        return {"seen": rlpipe.Column((2,), "int32")}

    def decide(self, module, inputs):
        decision = super().decide(module, inputs)
        return dataclasses.replace(decision, extras=decision.extras | {"seen": inputs.obs["obs"].long()})

    def explore(self, decision, rank, rng):
        action, notes = super().explore(decision, rank, rng)
        return action, notes | {"seen": decision.extras["seen"]}


class NotingDQN(Noting, rlpipe.ApexDQN):
    pass


class NotingR2D2(Noting, rlpipe.R2D2):
    pass


class NotingPPO(Noting, rlpipe.PPO):
    pass


class Forgetful(rlpipe.ApexDQN):
    def extra_columns(self):
        return {"seen": rlpipe.Column()}


class Misshapen(rlpipe.ApexDQN):
    def extra_columns(self):
        return {"q_max": rlpipe.Column((2,))}


class Adding(rlpipe.PPO):
    """Its state is the sum of the episode's previous rewards and actions, which it notes too."""

    time_major, state_size = True, 1

    def decide(self, module, inputs):
        decision = super().decide(module, inputs)
        state = inputs.state + (inputs.prev_reward + 10 * inputs.prev_action)[:, None]
        return dataclasses.replace(decision, state=state, extras=decision.extras | {"sum": state[:, 0]})

    def extra_columns(self):
        return {"sum": rlpipe.Column()}

    def explore(self, decision, rank, rng):
        action, notes = super().explore(decision, rank, rng)
        return action, notes | {"sum": np.array(decision.extras["sum"])}


class Leaky(rlpipe.Core):
    traceable = True

    def __init__(self, inputs, size, keep=0.5):
        super().__init__()
        self.linear, self.keep, self.state_size = nn.Linear(inputs, size), keep, size

    def forward(self, x, state):
        outputs = []
        for step in self.linear(x):
            outputs.append(state := self.keep * state + step.tanh())
        return torch.stack(outputs), state


class Wide(Leaky):
    def forward(self, x, state):
        return x, state


class Cheating(Leaky):
    def forward(self, x, state):
        return self.linear(x).cumsum(0), state


class Unrated(rlpipe.ApexDQN):
    first_priorities = rlpipe.OffPolicy.first_priorities


class Unmeasured(rlpipe.ApexDQN):
    traceable = True

    def loss(self, module, target, batch, weights):
        return rlpipe.Loss(super().loss(module, target, batch, weights).total)


class SlowToStart(rlpipe.ApexDQN):
    def update_target(self, module, target, updates):
        if updates == 1:
            time.sleep(8)
