"""Small datasets, and short runs that learn from them."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import rlpipe
from rlpipe.interop.minari_files import fill_storage, new_storage
from rlpipe.sources.dataset import COLUMNS

BRIEF = ["cluster=inline", "logger=none", "network.hidden=[16]", "algorithm.batch_size=32", "cluster.cpu_graphs=false"]


def write_logs(obs, actions, rewards, lengths, terminated, action_space, name="plant"):
    """As `rlpipe import` does."""
    Path(name).mkdir()
    seen = spaces.Box(-np.inf, np.inf, np.shape(obs)[1:])
    storage = new_storage(Path(name, "data"), name, seen, action_space, {COLUMNS: {}})
    arrays = np.float32(obs), np.array(actions, action_space.dtype), np.float64(rewards)
    fill_storage(storage, *arrays, np.array(lengths), np.array(terminated))


class Valve(gymnasium.Env):
    """One step. The valve goes from 0 to 100, and the best opening is 50 plus 20 times the observation."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(0, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, -abs(float(action[0] - 50 - 20 * self.obs[0])), True, False, {}


def log_the_valve(count=400, noise=0.0, name="plant"):
    """By an operator who opens it 5 too far. The bounds are those seen."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (count, 1))
    actions = np.float32(55 + 20 * obs + rng.normal(0, noise, (count, 1)))
    rewards, space = -np.abs(actions - 50 - 20 * obs)[:, 0], spaces.Box(actions.min(), actions.max(), (1,))
    write_logs(obs.repeat(2, 0), actions, rewards, [1] * count, [True] * count, space, name)


def learn(algorithm, *overrides, updates=300, env=("env=none",), quiet=True):
    words = [f"algorithm={algorithm}", *env, "data.path=plant", *BRIEF, f"stop.updates={updates}", *overrides]
    return rlpipe.train(words, quiet=quiet)
