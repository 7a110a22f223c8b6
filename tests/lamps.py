"""Environments as people really write them, after public bug reports. In each, the best return is 5.

`Batch` and `Pair` give any of them the form of a batched simulator or of a game, and pass on whatever it returns.
"""

import fcntl
import itertools
import random
from pathlib import Path

import gymnasium
import numpy as np
import optree
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import ParallelEnv

LAMPS = np.eye(3, dtype=np.float32)


class Lamps(gymnasium.Env):
    """Each of five steps pays 1 for naming the lamp that is lit."""

    observation_space, action_space, rounds = Box(0, 1, (3,)), Discrete(3), 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.lamp = 0, self.draw()
        return self.show(), self.info()

    def step(self, action):
        reward = self.pay(action)
        self.t, self.lamp = self.t + 1, self.draw()
        return self.show(), reward, self.t >= self.rounds, False, self.info()

    def draw(self):
        return int(self.np_random.integers(3))

    def show(self):
        return LAMPS[self.lamp]

    def pay(self, action):
        return float(action == self.lamp)

    def info(self):
        return {}


_THE_ONE = Lamps()


def same_object():
    return _THE_ONE


class SharedWorld(Lamps):
    """Its engine is one for each process."""

    engine = {}
    lamp = property(lambda self: self.engine["lamp"], lambda self, lamp: self.engine.update(lamp=lamp))


class OneRig(Lamps):
    """Only `rigs` copies can be open at a time."""

    def __init__(self, rigs=1):
        for rig in range(rigs):
            self.cable = Path(f"rig{rig}.lock").open("w")  # noqa: SIM115
            try:
                fcntl.flock(self.cable, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                self.cable.close()
        raise OSError("the rig is in use")

    def close(self):
        self.cable.close()


class GlobalGenerators(Lamps):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def draw(self):
        return (np.random.randint(3) + random.randrange(3) + int(torch.randint(3, ()))) % 3


class Unseeded(Lamps):
    def draw(self):
        return random.SystemRandom().randrange(3)


class Drifts(Lamps):
    """It ignores its seed, and its third run of episodes happens to differ from the first two and the fourth."""

    seedings = 0

    def reset(self, *, seed=None, options=None):
        self.seedings += seed is not None
        return super().reset(seed=seed)

    def draw(self):
        return int(self.seedings == 4)  # the check's own play comes first


class Ages(Lamps):
    """All copies read one clock."""

    clock = itertools.count()

    def draw(self):
        return next(self.clock) // 50 % 3


class SecondCrashes(Lamps):
    def __init__(self, worker_index=0):
        self.pay = (lambda action: 1 / 0) if worker_index else self.pay


class PopsConfig(Lamps):
    def __init__(self, config):
        self.rounds = config.pop("rounds", 2)


class ResetOptions(Lamps):
    def reset(self, *, seed=None, options=None):
        self.rounds = (options or {}).pop("rounds", 2)
        return super().reset(seed=seed)


class JustPaints(Lamps):
    """It has no parameter `render_mode`."""

    def render(self):
        return np.uint8(np.ones((32, 32, 1)) * 255 * LAMPS[self.lamp])


class OwnBounds(Lamps):
    def __init__(self, vector_index=0, least=10.0):
        self.peak = least * (1 + vector_index)
        self.observation_space = Box(0, self.peak, (3,))

    def show(self):
        return LAMPS[self.lamp] * self.peak


class Shows(Lamps):
    """Always shows `value`."""

    def __init__(self, space, value):
        self.observation_space, self.show = space, lambda: value


class Tensors(Lamps):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, torch.tensor(reward, requires_grad=True), torch.tensor(terminated), torch.tensor(truncated), info

    def show(self):
        return torch.tensor(LAMPS[self.lamp], requires_grad=True) * 1

    def info(self):
        mask = torch.tensor([True, True, False])
        return {"cost": torch.tensor(0.5, requires_grad=True), "is_success": torch.tensor(True), "action_mask": mask}


class OpenDoor(Lamps):
    """The beam through the open door reads inf. The terminal observation is NaN."""

    observation_space = Box(0, np.inf, (3,))

    def show(self):
        beams = np.where(LAMPS[self.lamp], np.inf, self.np_random.uniform(1, 4, 3)).astype(np.float32)
        return beams if self.t < self.rounds else beams * np.nan


class BlowsUp(Lamps):
    observation_space = Dict(speed=Box(1000, 1001, (1,)), room=Discrete(3))

    def __init__(self, is_cut=False):
        self.is_cut = is_cut

    def step(self, action):
        obs, reward, done, _, info = super().step(action)
        return obs, reward, done and not self.is_cut, done and self.is_cut, info

    def show(self):
        speed, room = (1000.5, self.lamp) if self.t < self.rounds else (np.nan, 3)
        return {"speed": np.float32([speed]), "room": room}


class DictMask(Lamps):
    """Its mask is a Dict like its actions, in another order. The forbidden gear raises."""

    action_space = Dict([("lamp", Discrete(3)), ("gear", Discrete(2))])
    observation_space = Dict(
        seen=Box(0, 1, (3,)), action_mask=Dict([("gear", MultiBinary(2)), ("lamp", MultiBinary(3))])
    )

    def show(self):
        mask = {"lamp": np.ones(3, np.int8), "gear": np.eye(2, dtype=np.int8)[self.t % 2]}
        return {"seen": LAMPS[self.lamp], "action_mask": mask}

    def pay(self, action):
        assert action["gear"] == self.t % 2, "forbidden gear"
        return super().pay(action["lamp"])


class TupleMask(Lamps):
    action_space = MultiDiscrete([3, 2])
    observation_space = Dict(seen=Box(0, 1, (3,)), action_mask=Tuple([MultiBinary(3), MultiBinary(2)]))

    def info(self):
        return {"action_mask": (np.ones(3, np.int8), np.eye(2, dtype=np.int8)[self.t % 2])}

    def show(self):
        return {"seen": LAMPS[self.lamp]} | self.info()

    def pay(self, action):
        assert action[1] == self.t % 2, "forbidden gear"
        return super().pay(action[0])


class TupleMaskInInfo(TupleMask):
    observation_space, show = Lamps.observation_space, Lamps.show


class DictMaskInInfo(DictMask):
    observation_space, show = Lamps.observation_space, Lamps.show

    def info(self):
        return {"action_mask": DictMask.show(self)["action_mask"]}


class MaskBesideSpace(Lamps):
    """As in PettingZoo's tutorial on masks, its space describes only obs["observation"]."""

    observation_space, action_space = MultiDiscrete([3]), Discrete(4)

    def show(self):
        return {"observation": (self.lamp,), "action_mask": [1, 1, 1, 0]}

    def pay(self, action):
        assert action != 3, "forbidden move"
        return super().pay(action)


class MaskLeftOutOfDict(MaskBesideSpace):
    observation_space = Dict(observation=MultiDiscrete([3]))


def _stacked(*nests):
    def stack(*leaves):
        return torch.stack(leaves) if torch.is_tensor(leaves[0]) else np.array(leaves)

    def is_array(node):
        return isinstance(node, list | tuple) and all(map(np.isscalar, node))

    return optree.tree_map(stack, *nests, is_leaf=is_array)


class Batch(gymnasium.vector.VectorEnv):
    """Its copies' episodes all have one length."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, of, num_envs=2, **kwargs):
        self.num_envs, self.copies = num_envs, [globals()[of](**kwargs) for _ in range(num_envs)]
        self.single_observation_space = self.copies[0].observation_space
        self.single_action_space = self.copies[0].action_space

    def reset(self, *, seed=None, options=None):
        self.options, self.is_over = options or {}, False
        seeds = [None if seed is None else seed + index for index in range(self.num_envs)]
        return _stacked(
            *(copy.reset(seed=s, options=dict(self.options)) for copy, s in zip(self.copies, seeds, strict=True))
        )

    def step(self, actions):
        if self.is_over:
            obs, info = self.reset(options=self.options)
            return obs, np.zeros(self.num_envs), *np.zeros((2, self.num_envs), bool), info
        rows = [copy.step(optree.tree_map(lambda x, i=i: x[i], actions)) for i, copy in enumerate(self.copies)]
        self.is_over = bool(rows[0][2] or rows[0][3])
        return tuple(_stacked(*column) for column in zip(*rows, strict=True))


class Pair(ParallelEnv):
    """Two agents, each with an environment of its own."""

    metadata, possible_agents = {}, ["left", "right"]

    def __init__(self, of, vector_index=0, **kwargs):
        kwargs |= {"vector_index": vector_index} if of == "OwnBounds" else {}
        self.envs = {agent: globals()[of](**kwargs) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return self._by_agent([env.reset(seed=seed, options=dict(options or {})) for env in self.envs.values()])

    def step(self, actions):
        rows = [env.step(actions[agent]) for agent, env in self.envs.items()]
        self.agents = [] if self.envs["left"].t >= self.envs["left"].rounds else self.agents
        return self._by_agent(rows)

    def _by_agent(self, rows):
        return tuple(dict(zip(self.envs, column, strict=True)) for column in zip(*rows, strict=True))
