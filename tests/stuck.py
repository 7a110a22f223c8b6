"""Environments that hang where they are told to, or whose constructors raise."""

import ctypes
import json
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import rlpipe


class _Hanging:
    """Hangs in `where`: in every copy, or in those of one `worker`. Each copy adds a line to the file `made`.

    It sleeps in Python, or sleeps in C code that holds the GIL (`native`), or loops in C code that no signal can
    interrupt (`spin`). With `slow`, it returns after three seconds.
    """

    def __init__(self, where=None, how="sleep", worker=None, worker_index=0, render_mode=None):
        self.where, self.how, self.render_mode = where if worker in (None, worker_index) else None, how, render_mode
        with Path("made").open("a") as file:
            file.write(f"{worker_index}\n")
        self.hang("constructor")

    def hang(self, place):
        if place == self.where and self.how == "slow":
            time.sleep(3)
            Path("returned").touch()
        while place == self.where and self.how != "slow":
            {"sleep": time.sleep, "native": ctypes.PyDLL(None).sleep, "spin": _spin}[self.how](3600)

    def set_level(self, level):
        self.hang("set_level")

    def render(self):
        self.hang("render")
        return np.zeros((8, 8, 3), np.uint8)

    def close(self):
        self.closed = True  # or a batch would be closed again when it is collected
        self.hang("close")


def _spin(seconds):
    sum(range(10**15))


class Stuck(_Hanging, gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.hang("reset")
        return 0, {}

    def step(self, action):
        self.hang("step")
        return 0, float(action), True, False, {}


class StuckBatch(_Hanging, gymnasium.vector.VectorEnv):
    num_envs = 2
    single_observation_space = single_action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.hang("reset")
        return np.zeros(2, int), {}

    def step(self, actions):
        self.hang("step")
        return np.zeros(2, int), np.zeros(2), np.zeros(2, bool), np.zeros(2, bool), {}


class StuckGame(_Hanging, ParallelEnv):
    metadata, possible_agents = {}, ["a", "b"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def state(self):
        self.hang("state")
        raise NotImplementedError

    def reset(self, seed=None, options=None):
        self.hang("reset")
        self.agents = ["a", "b"]
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        self.hang("step")
        self.agents = []
        return {"a": 0, "b": 0}, {"a": 1.0, "b": 1.0}, {"a": True, "b": True}, {}, {}


class SetsLevel(rlpipe.Callback):
    def on_report(self, run, metrics):
        run.call_envs("set_level", 1)


def raises(kind="KeyError", api_token=None):
    if kind == "json":
        json.loads("{")
    raise {"KeyError": KeyError, "TypeError": TypeError, "OSError": OSError}[kind]("no licence")


def raising_wrapper(env):
    raises("OSError")


def makes_another():
    return gymnasium.make("Raises-v0", kind="TypeError", api_token="hunter2")


gymnasium.register("Raises-v0", raises)
