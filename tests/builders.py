"""Jobs, fragments and small environments for tests, built from plain dicts and without Hydra."""

import copy
import json
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from rlpipe.algorithms.modules import get_weights, make_module
from rlpipe.sources.opening import open_source
from rlpipe.spec.config import Experiment, NetworkConfig, ReplayConfig
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.fragment import NO_ITEM, Fragment
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.section import parse
from rlpipe.spec.spaces import DiscreteActions, EnvSpec, ObsPart

RETURN_VECTORS = json.loads((Path(__file__).parent / "data" / "return_vectors.json").read_text())

# Apart from conf/ on purpose: tuning a default must not move the literal values in tests.
SETTINGS = {
    "seed": 0,
    "run_dir": "unused",
    "work_dir": ".",
    "init_from": None,
    "algorithm": {
        "_target_": "rlpipe.algorithms.apex_dqn.ApexDQN",
        "lr": 1e-3,
        "gamma": 0.5,
        "batch_size": 8,
        "max_grad_norm": None,
        "average_over_updates": None,
        "advantage_learning": 0,
        "n_step": 3,
        "dueling": True,
        "target_update_every": 100,
        "epsilon_base": 0.4,
        "epsilon_alpha": 7,
        "clip_rewards": False,
        "normalize_rewards": False,
        "huber_delta": None,
        "optimizer": "adam",
        "optimizer_eps": 1e-8,
    },
    "env": {"kind": "gym", "id": "builders:Counter-v0"},
    "network": {
        "encoder": "auto",
        "conv_filters": None,
        "halve_images": False,
        "subtract_background": False,
        "hidden": [16],
        "head_hidden": [],
        "layer_norm": False,
        "precision": "float32",
        "normalize": False,
    },
    "replay": {
        "prioritized": True,
        "capacity": 1000,
        "learning_starts": 32,
        "samples_per_insert": 1,
        "alpha": 0.5,
        "beta": 0.5,
    },
    "cluster": {
        "runtime": "inline",
        "num_env_runners": 1,
        "num_envs_per_env_runner": 1,
        "num_learners": 1,
        "num_threads_per_learner": 1,
        "num_gpus_per_learner": 0,
        "num_gpus_per_env_runner": 0,
        "rollout_fragment_length": 8,
        "weight_sync_steps": 8,
        "timeout_s": 60,
    },
    "transport": {"kind": "ray"},
    "logger": {"wandb": False, "tensorboard": False, "project": "test", "entity": None, "tags": [], "mode": "disabled"},
    "stop": {"env_steps": None, "time_s": None, "eval_return": None},
    "evaluation": {"every_env_steps": None, "episodes": 4, "epsilon": 0, "max_episode_steps": 1000},
    "checkpoint": {"every_s": None, "snapshot_every_env_steps": None},
}

_SHARED = {"lr": 1e-3, "gamma": 0.5, "batch_size": 8}
PPO = _SHARED | {
    "_target_": "rlpipe.algorithms.ppo.PPO",
    "num_epochs": 2,
    "max_policy_lag": 1,
    "gae_lambda": 0.5,
    "clip_param": 0.2,
    "entropy_coeff": 0.1,
    "vf_loss_coeff": 0.5,
    "initial_std": 0.5,
    "normalize_observations": True,
    "clip_rewards": False,
}
DPG = _SHARED | {
    "_target_": "rlpipe.algorithms.apex_dpg.ApexDPG",
    "n_step": 2,
    "tau": 0.1,
    "exploration_noise": 0.3,
    "least_exploration_noise": 0.3,
    "twin_q": False,
    "target_noise": 0,
    "saturation_penalty": 0,
}
SAC = _SHARED | {
    "_target_": "rlpipe.algorithms.sac.SAC",
    "n_step": 1,
    "tau": 0.1,
    "initial_temperature": 0.5,
    "target_entropy": -1,
}
R2D2_SETTINGS = SETTINGS["algorithm"] | {
    "_target_": "rlpipe.algorithms.r2d2.R2D2",
    "n_step": 2,
    "epsilon_base": 1,  # every action is random, and so differs from the greedy one half the time
    "sequence_length": 4,
    "burn_in": 3,
    "overlap": 2,
    "stored_state": True,
    "core": "lstm",
    "core_size": 8,
    "skip_connection": True,
    "value_rescaling": True,
    "priority_eta": 0.9,
    "sum_over_time": False,
}

ATARI_PROTOCOL = {
    "sticky_actions": 0,
    "noop_max": 0,
    "full_action_space": False,
    "fire_on_reset": False,
    "max_frames": 108_000,
    "frame_skip": 4,
    "frame_stack": 4,
}


def make_experiment(**changes):
    """`SETTINGS`, with each section that is named updated by the dict given for it."""
    merged = {key: SETTINGS[key] | value if isinstance(value, dict) else value for key, value in changes.items()}
    given = changes.get("algorithm", {})
    if "gae_lambda" in given or given.get("_target_") in (DPG["_target_"], SAC["_target_"]):
        merged["algorithm"] = changes["algorithm"]
    return parse(Experiment, SETTINGS | merged)


def make_job(**changes):
    config = make_experiment(**changes)
    source = open_source(config.env, 1)
    source.close()
    return Job(config, source.specs, num_parameters=0, lineup=source.lineup)


def make_source(env, num_envs=1, **options):
    return open_source(parse(EnvConfig, env), num_envs, **options)


def agent_of(runner, policy=SOLE):
    """The network that acts in an env runner."""
    return runner._cutters[policy]._explorer.agent


def gym_env(env_id, **kwargs):
    return {"kind": "gym", "id": env_id, "kwargs": kwargs}


def counter_env(**kwargs):
    return gym_env("builders:Counter-v0", **kwargs)


def atari_env(game, **protocol):
    return {"kind": "atari", "id": None, "game": game, "protocol": ATARI_PROTOCOL | protocol}


def stacked_env(shape, size=3, padding="reset", dtype=np.uint8):
    """Its episodes have four steps of random frames."""
    limit = {"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": 4}
    stack = {"_target_": "gymnasium.wrappers.FrameStackObservation", "stack_size": size, "padding_type": padding}
    kwargs = {"observation_space": spaces.Box(0, 255, shape, dtype)}
    return {"id": "builders:AnySpaces-v0", "kwargs": kwargs, "wrappers": [stack, limit], "image_stacks": True}


def network_config(**changes):
    return NetworkConfig(**SETTINGS["network"] | changes)


def replay_config(**changes):
    return ReplayConfig(**SETTINGS["replay"] | changes)


def pixel_spec(stack=1, dtype="uint8"):
    """Frames of one pixel, so that a frame is a number and a stack is a short list."""
    part = ObsPart(name="obs", kind="image", source_shape=(1, 1, stack), dtype=dtype, stack=stack)
    return EnvSpec(parts=(part,), actions=DiscreteActions(sizes=(2,), starts=(0,)))


def make_fragment(spec, rows, frames, *, reward=None, priority=None, runner=0, offset=0, first=True):
    """A fragment of one environment, whose frames [T] are each filled with one number.

    `rows` has a letter a row: "." is a step, "T" a step that terminates, and "F" an episode's last observation.
    `first` says whether the top row opens an episode. Rewards equal the frames unless given.
    """
    (part,) = spec.parts
    letters = np.array(list(rows))[:, None]
    final = letters == "F"
    numbers = np.array(frames)[:, None]
    reward = numbers if reward is None else np.array(reward)[:, None]
    obs = np.empty((len(rows), 1, *part.stored_shape), part.dtype)
    obs.T[:] = numbers.T
    return Fragment(
        runner=runner,
        offset=offset,
        version=0,
        obs={part.name: obs},
        action=numbers.astype(np.int64),
        reward=(reward * ~final).astype(np.float32),
        first=np.concatenate([[[first]], final[:-1]]),
        terminated=letters == "T",
        final=final,
        priority=np.full(final.shape, NO_ITEM) if priority is None else np.array(priority, float)[:, None],
    )


def constant_q(algorithm, q):
    """Weights under which a network with no hidden layer in its head gives the action values `q` everywhere."""
    weights = {name: np.zeros_like(array) for name, array in get_weights(make_module(algorithm)).items()}
    for name, array in weights.items():
        if name.endswith("output0.bias"):
            array[:] = [*q, np.mean(q)][: len(array)]
    return weights


def every_item(replay, draws=2048):
    """A sample that holds each of the replay's items once, oldest first. Each needs 2/draws of the mass."""
    sample = replay.sample(draws)
    _, once = np.unique(sample.keys, return_index=True)

    def thinned(value):
        return {name: part[once] for name, part in value.items()} if isinstance(value, dict) else value[once]

    batch = type(sample.batch)(**{name: thinned(value) for name, value in vars(sample.batch).items()})
    return type(sample)(sample.keys[once], sample.weights[once], batch)


class Counter(gymnasium.Env):
    """Shows [episode, step], pays `scale` times the step's number, and terminates after `length` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=4, scale=1.0, crash_at=None):
        self.length, self.scale, self.crash_at, self.episode = length, scale, crash_at, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {"step": 0}

    def step(self, action):
        self.t += 1
        if self.t == self.crash_at:
            raise RuntimeError("the simulator broke")
        obs = np.array([self.episode, self.t], np.float32)
        return obs, self.scale * self.t, self.t == self.length, False, {"step": self.t, "text": "words"}


class Bandit(gymnasium.Env):
    """Shows nothing and pays the number of the action, for `shortest` to `longest` steps."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, actions=2, shortest=10, longest=10):
        self.action_space = spaces.Discrete(actions)
        self.shortest, self.longest = shortest, longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(self.shortest, self.longest + 1))
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), float(action), self.left == 0, False, {}


class AnySpaces(gymnasium.Env):
    """Shows random members of its observation space, and notes them in `shown` and its actions in `taken`."""

    def __init__(self, observation_space=None, action_space=None, shown=None, taken=None):
        self.observation_space = spaces.Discrete(2) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.shown, self.taken = [] if shown is None else shown, [] if taken is None else taken

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space = copy.deepcopy(self.observation_space)
            self.observation_space.seed(seed)
        return self._show(), {}

    def step(self, action):
        self.taken.append(action)
        return self._show(), 1.0, False, False, {}

    def _show(self):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]


class Faulty(gymnasium.Env):
    """Goes wrong in the way that `fault` names."""

    observation_space = spaces.Dict(position=spaces.Box(-1, 1, (1,)), room=spaces.Discrete(3, start=1))
    action_space = spaces.Discrete(2)

    def __init__(self, fault):
        self.fault = fault
        self._maybe_raise("init")

    def reset(self, *, seed=None, options=None):
        self._maybe_raise("reset")
        return {"position": np.array([np.nan if self.fault == "nan_reset" else 0], np.float32), "room": 1}, {}

    def step(self, action):
        self._maybe_raise("step")
        position = {"nan_obs": np.nan, "inf_obs": np.inf}.get(self.fault, 0)
        room = {"room_too_low": 0, "room_too_high": 4}.get(self.fault, 3)
        reward = {"nan_reward": np.nan, "inf_reward": -np.inf}.get(self.fault, 0.0)
        return {"position": np.array([position], np.float32), "room": room}, reward, False, False, {}

    def _maybe_raise(self, place):
        if self.fault == place:
            raise RuntimeError("the simulator broke")


for _env in (Counter, Bandit, AnySpaces, Faulty):
    gymnasium.register(f"{_env.__name__}-v0", f"builders:{_env.__name__}")
