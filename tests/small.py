"""Tiny environments of kinds that users bring. Each docstring gives the right result."""

import multiprocessing
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Cue(gymnasium.Env):
    """Each of ten steps pays 1 for repeating a 0/1 cue. The best return is 10, and chance is 5."""

    observation_space = Box(0, 1, (2,), np.float32)
    action_space = Discrete(2)
    length = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.draw()
        return self.observe(), {}

    def step(self, action):
        reward = self.pay(action)
        self.t, self.cue = self.t + 1, self.draw()
        return self.observe(), reward, self.t == self.length, False, self.info()

    def draw(self):
        return int(self.np_random.integers(2))

    def observe(self):
        return np.eye(2, dtype=np.float32)[self.cue]

    def pay(self, action):
        return float(action == self.cue)

    def info(self):
        return {}


class Scaled(Cue):
    """The return is 10 k, for any k from 1e-6 to 1e6."""

    def __init__(self, k=1000.0):
        self.k = k

    def pay(self, action):
        return self.k * super().pay(action)


class LooseBounds(Cue):
    """Declares 0 to 255, and uses 0 and 1 among 400 entries. The return is 10."""

    observation_space = Box(0, 255, (400,), np.uint8)

    def observe(self):
        obs = self.np_random.integers(0, 2, 400, np.uint8)
        obs[0] = self.cue
        return obs


class FarFromZero(Cue):
    """The cue is lost if the observation becomes float32 before it is centred. The return is 10."""

    observation_space = Box(1e9, 1e9 + 1, (1,), np.float64)

    def observe(self):
        return np.array([1e9 + self.cue])


class OutOfBounds(Cue):
    """One entry lies far outside its bounds. The return is 10, with one warning that names the entry."""

    def observe(self):
        return np.float32([self.cue, 500])


class Depth(Cue):
    """A 16-bit image. The return is 10."""

    observation_space = Box(0, 65535, (12, 12, 1), np.uint16)

    def observe(self):
        image = self.np_random.integers(0, 16000, (12, 12, 1), np.uint16)
        image[6 * self.cue : 6 * self.cue + 6] += 32000
        return image


class Colour(Cue):
    """Under FrameStackObservation it is still an image, with convolutions. The return is 10."""

    observation_space = Box(0, 255, (40, 40, 3), np.uint8)

    def observe(self):
        frame = np.zeros((40, 40, 3), np.uint8)
        frame[10:30, 10:30, self.cue] = 255
        return frame


class Level(Cue):
    """One cue for a whole episode. The return is 10, under NormalizeObservation or NormalizeReward too."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float32)

    def step(self, action):
        self.t += 1
        return self.observe(), self.pay(action), self.t == self.length, False, {}

    def observe(self):
        return np.float32([1 + self.cue])


class Timestamp(FarFromZero):
    """The same with no bounds to go by."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)


class Jackpot(Cue):
    """Pays a million times more from a copy's 1,000th step on."""

    steps = 0

    def pay(self, action):
        self.steps += 1
        return super().pay(action) * (1e6 if self.steps > 1000 else 1)


class Glitch(Cue):
    """In the 20th step of one training copy, an entry reads -9999 and the reward is -1e9."""

    observation_space, steps = Box(-np.inf, np.inf, (2,), np.float32), 0

    def __init__(self, worker_index=0, vector_index=0):
        self.is_faulty = (worker_index, vector_index) == (1, 0)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        return (np.float32([0, -9999]), -1e9, *rest) if self.is_faulty and self.steps == 20 else (obs, reward, *rest)


class Shrinks(Cue):
    """A training copy's observations and rewards are far larger in its first 200 steps."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, worker_index=0):
        self.left = 200 * bool(worker_index)

    def observe(self):
        return super().observe() * (1000 if self.left > 0 else 1)

    def pay(self, action):
        self.left -= 1
        return (0.5 + 0.5 * super().pay(action)) * (1e4 if self.left > 0 else 1)


class Lottery(Cue):
    """The first action pays 2. The second pays 10,000 once in 200 times, and so is worth 50."""

    def pay(self, action):
        return 1e4 * (self.np_random.random() < 0.005) if action else 2.0


class Corridor(gymnasium.Env):
    """Twelve cells; `KEY[cell]` goes on, and any other action goes back. The end pays 1, less a cost a step."""

    KEY = np.random.default_rng(0).integers(4, size=12)
    observation_space, action_space = Discrete(13), Discrete(4)

    def __init__(self, cost=1e-5):
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.t = 0
        return 0, {}

    def step(self, action):
        self.cell, self.t = (self.cell + 1 if action == self.KEY[self.cell] else 0), self.t + 1
        won = self.cell == 12
        return self.cell, won - self.cost, won, self.t >= 20 and not won, {}


class Clocked(Cue):
    observation_space, steps = Box(0, np.inf, (3,), np.float32), 0

    def observe(self):
        self.steps += 1
        return np.float32([*super().observe(), self.steps])


class SteeredJackpot(Jackpot):
    action_space = Box(-1, 1, (1,), np.float32)

    def pay(self, action):
        return super().pay(int(action[0] > 0))


class Masked(Cue):
    """One of four actions is illegal at each step, and raises. No copy ever restarts, and the return is 10."""

    observation_space = Dict(observations=Cue.observation_space, action_mask=Box(0, 1, (4,), np.int8))
    action_space = Discrete(4)

    def action_masks(self):
        return np.arange(4) != 2 + self.cue

    def observe(self):
        return {"observations": super().observe(), "action_mask": self.action_masks().astype(np.int8)}

    def pay(self, action):
        if not self.action_masks()[action]:
            raise ValueError(f"action {action} is masked")
        return super().pay(action)


class WideAction(Cue):
    """Bounds of the largest float32 mean "unbounded". PPO's return is above 9."""

    action_space = Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,), np.float32)

    def pay(self, action):
        return max(-1.0, 1 - abs(float(action[0]) - self.cue))


class IntegerAction(Cue):
    """A Box of whole numbers. The return is 10."""

    action_space = Box(0, 3, (1,), np.int64)

    def pay(self, action):
        return float(action[0] == 3 * self.cue)


class TupleAction(Cue):
    """A discrete choice beside a continuous one. PPO's return is 10."""

    action_space = Tuple((Discrete(2), Box(-1, 1, (1,), np.float32)))

    def pay(self, action):
        return float(action[0] == self.cue and action[1][0] > 0)


class Switches(Cue):
    """Pays the share of 16 switches that equal the cue. The return is 10."""

    action_space = MultiBinary(16)

    def pay(self, action):
        return float(np.mean(action == self.cue))


class RaggedInfo(Cue):
    """Nobody asks for `info`, so nothing in it can fail a run. The return is 10."""

    def info(self):
        return {"legal_moves": np.arange(2 + self.cue)}


class IntOrFloatInfo(Cue):
    """With env.info_keys=[cost,kpi.idle], the means are 0.45 and 2."""

    def info(self):
        return {"cost": 0.9 if self.cue else 0, "kpi": {"idle": 2.0}}


class ArrayReward(Cue):
    """A reward of shape (1,), as arithmetic on a Box action gives. The return is 10."""

    def pay(self, action):
        return np.array([super().pay(action)])


class OldReset(Cue):
    """Gym's old interface. Exit 2 before any folder is made, with a message that names the new one."""

    def reset(self):
        return super().reset()[0]


class GlobalRandom(Cue):
    """Draws from the global generators. Two inline runs of one seed are equal, as are two evaluations of one --seed."""

    def draw(self):
        return int(np.random.randint(2))

    def pay(self, action):
        return super().pay(action) + random.random()


class FromFile(Cue):
    """Each step pays the number in a file. With data/pay.txt the return is 30, from whichever folder it is scored."""

    def __init__(self, path):
        self.amount = float(Path(path).read_text())

    def pay(self, action):
        return self.amount


class Table(Cue):
    """`pay` has integer keys (conf/experiment/table.yaml). The return is 10 in training, in eval and after a resume."""

    def __init__(self, pay):
        self.table = pay

    def pay(self, action):
        return self.table.get(int(action == self.cue), 0.0)


class Slow(Cue):
    """A simulator that takes 0.1 s a step and no CPU. It trains with the defaults, and no runner is replaced."""

    def pay(self, action):
        time.sleep(0.1)
        return super().pay(action)


class OffByOne(Cue):
    """Raises at the last of 1,200 steps, in every episode. Training and eval exit 1 and name the IndexError."""

    length = 1200

    def info(self):
        return {"price": np.zeros(self.length)[self.t]}


class MaskedApart(Masked):
    """Its mask is in `info` and in a method, and not in the observation. The return is 10."""

    observation_space = Cue.observation_space

    def __init__(self, broken=None):
        self.broken = broken

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def observe(self):
        return Cue.observe(self)

    def info(self):
        mask = self.action_masks()
        return {
            "action_mask": {"short": mask[:3], "empty": mask & False}.get(self.broken if self.t == 7 else None, mask)
        }

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


class MaskedChoices(Cue):
    """Two choices. The second's best-paid option is illegal when the cue is 0, and raises. The return is 10."""

    observation_space = Dict(cue=Cue.observation_space, action_mask=MultiBinary(5))
    action_space = MultiDiscrete([2, 3], start=[0, 1])

    def observe(self):
        return {"cue": super().observe(), "action_mask": np.int8([1, 1, 1, 1, self.cue]) * (self.t < self.length)}

    def pay(self, action):
        if action[1] > 2 + self.cue:
            raise ValueError(f"action {action} is masked")
        return 0.5 * (action[0] == self.cue) + 0.5 * (action[1] - 1 - self.cue)


class Succeeds(Cue):
    """Says `is_success` at the end of an episode whose last cue is 1, and nothing otherwise."""

    def __init__(self, bonus=0.0, entries=2):
        self.bonus, self.observation_space = bonus, Box(0, 1, (entries,), np.float32)

    def pay(self, action):
        return self.bonus + (self.t == self.length - 1) * self.np_random.random() * 1e-6

    def info(self):
        return {"is_success": True} if self.t == self.length and self.cue else {}


class Switchback(gymnasium.Env):
    """Sutton and Barto's Example 13.1. Only a stochastic policy reaches the goal; the best return is about -11.7."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.t = 0
        return 0, {}

    def step(self, action):
        move = 1 if action else -1
        self.place, self.t = max(0, self.place + (-move if self.place == 1 else move)), self.t + 1
        return 0, -1.0, self.place == 3, self.t == 200, {}


class Exits(Cue):
    """The run exits 1, and says that the environment called sys.exit."""

    def pay(self, action):
        sys.exit()


def _echo(pipe):
    while True:
        pipe.send(pipe.recv())


class WithChildren(Cue):
    """Starts processes. After a SIGKILL of the command they end within 30 s, and the run can be resumed."""

    def __init__(self):
        self.pipe, other = multiprocessing.Pipe()
        self.server = multiprocessing.Process(target=_echo, args=(other,), daemon=True)
        self.server.start()
        self.simulator = subprocess.Popen(["sleep", "600"])

    def close(self):
        self.server.kill()
        self.simulator.kill()


class Hangs(Cue):
    """Its `call` never returns once it has made `after` steps. A `deaf` one takes no signal, as native code may."""

    def __init__(self, call=None, after=200, deaf=False, raises=False):
        self.call, self.left, self.deaf, self.raises = call, after, deaf, raises

    def hang(self, call):
        if call == self.call and self.left <= 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM] * self.deaf)
            time.sleep(3600)

    def pay(self, action):
        self.left -= 1
        self.hang("step")
        assert self.left > 0 or not self.raises
        return super().pay(action)

    def close(self):
        self.hang("close")


class Chatty(Cue):
    def pay(self, action):
        print("a step", flush=True)
        return super().pay(action)
