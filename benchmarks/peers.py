"""One throughput measurement of a peer, in a process of its own: peers.py PEER WORKLOAD LAYOUT SECONDS."""

import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from torch import nn

_CAPACITY, _WARM_UP = 100_000, 2_000  # as in conf/experiment/bench_*.yaml
_PPO_STEPS = 32  # of each environment in a round
_RLLIB_MODEL = {
    "fcnet_hiddens": [128, 128],
    "fcnet_activation": "relu",
    "head_fcnet_hiddens": [],
    "vf_share_layers": False,
}


@dataclass(frozen=True)
class Workload:
    envs: int
    batch: int
    samples_per_insert: int


WORKLOADS = {
    "cartpole": Workload(64, 256, 4),
    "minatar": Workload(32, 128, 4),
    "pong": Workload(16, 64, 1),
    "ppo": Workload(64, 256, 4),
}


def _capacity(name: str) -> int:
    return 20_000 if name == "pong" else _CAPACITY  # the peers store every frame many times


def sb3(name: str, layout: str, seconds: float) -> dict[str, float]:
    """`layout` is torch's thread count, and then ",processes" for a process for each environment."""
    from stable_baselines3 import DQN

    threads, _, processes = layout.partition(",")
    torch.set_num_threads(int(threads))
    work = WORKLOADS[name]
    policy, envs, policy_kwargs = _sb3_parts(name, work.envs, bool(processes))
    steps_per_update = work.batch // work.samples_per_insert
    model = DQN(
        policy,
        envs,
        buffer_size=_capacity(name),
        learning_starts=_WARM_UP,
        batch_size=work.batch,
        train_freq=steps_per_update // work.envs,
        n_steps=3,
        exploration_fraction=1e-9,
        policy_kwargs=policy_kwargs,
        device="cpu",
    )
    model.learn(_WARM_UP + 10 * steps_per_update)
    steps, updates, start = model.num_timesteps, model._n_updates, time.perf_counter()
    model.learn(10**9, callback=lambda *_: time.perf_counter() - start < seconds, reset_num_timesteps=False)
    return _rates(model.num_timesteps - steps, (model._n_updates - updates) * work.batch, start)


def _sb3_parts(name: str, count: int, processes: bool) -> tuple[str, Any, dict[str, Any]]:
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    if name == "cartpole":
        return "MlpPolicy", make_vec_env(lambda: gymnasium.make("CartPole-v1"), count), {"net_arch": [128, 128]}
    if name == "pong":
        import ale_py  # noqa: F401  # registers the games

        spread = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if processes else {}
        return "CnnPolicy", VecFrameStack(make_atari_env("PongNoFrameskip-v4", count, **spread), 4), {}

    import minatar.gym

    class Convolution(BaseFeaturesExtractor):
        def __init__(self, space: gymnasium.Space) -> None:
            super().__init__(space, 16 * 8 * 8)
            self.layers = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten())

        def forward(self, x: torch.Tensor) -> torch.Tensor:  # [B, H, W, C]
            return self.layers(x.permute(0, 3, 1, 2))

    minatar.gym.register_envs()
    envs = make_vec_env(lambda: gymnasium.make("MinAtar/Breakout-v1"), count)
    return "MlpPolicy", envs, {"features_extractor_class": Convolution, "net_arch": [128]}


def rllib(name: str, layout: str, seconds: float) -> dict[str, float]:
    """`layout` is the number of remote env runners, and then torch's thread count: "0,1"."""
    from rlpipe.compat.ray_local import local_ray

    runners, threads = map(int, layout.split(","))
    work = WORKLOADS[name]
    with local_ray(num_cpus=runners + 1, num_gpus=0):
        config = _rllib_ppo(work) if name == "ppo" else _rllib_dqn(work, _capacity(name), runners)
        algorithm = (
            _rllib_task(config, name)
            .env_runners(num_env_runners=runners, num_envs_per_env_runner=work.envs)
            .reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=0)
            .build_algo()
        )
        torch.set_num_threads(threads)

        def iterate() -> tuple[int, int]:
            result = algorithm.train()
            learner = result.get("learners", {}).get("__all_modules__", {})
            return result["num_env_steps_sampled_lifetime"], learner.get("num_module_steps_trained_lifetime", 0)

        while not (first := iterate())[1]:
            pass
        start = time.perf_counter()
        last = first
        while time.perf_counter() - start < seconds:
            last = iterate()
        rates = _rates(last[0] - first[0], last[1] - first[1], start)
        algorithm.stop()
    return rates


def sb3_ppo(name: str, layout: str, seconds: float) -> dict[str, float]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(int(layout))
    work = WORKLOADS[name]
    model = PPO(
        "MlpPolicy",
        make_vec_env(lambda: gymnasium.make("CartPole-v1"), work.envs),
        n_steps=_PPO_STEPS,
        batch_size=work.batch,
        n_epochs=work.samples_per_insert,
        policy_kwargs={"net_arch": [128, 128], "activation_fn": nn.ReLU},
        device="cpu",
    )
    model.learn(work.envs * _PPO_STEPS)
    steps, epochs, start = model.num_timesteps, model._n_updates, time.perf_counter()
    while time.perf_counter() - start < seconds:
        model.learn(4 * work.envs * _PPO_STEPS, reset_num_timesteps=False)
    return _rates(model.num_timesteps - steps, (model._n_updates - epochs) * work.envs * _PPO_STEPS, start)


def _rllib_task(config: Any, name: str) -> Any:
    from ray.tune import register_env

    if name not in ("minatar", "pong"):
        config.env_runners(gym_env_vectorize_mode="vector_entry_point")
        return config.environment("CartPole-v1").rl_module(model_config=_RLLIB_MODEL)

    def make(_: Any) -> gymnasium.Env:
        if name == "pong":
            from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

            return wrap_atari_for_new_api_stack(gymnasium.make("ale_py:PongNoFrameskip-v4"), dim=84, framestack=4)
        from minatar.gym import BaseEnv

        env = BaseEnv("breakout", use_minimal_action_set=True)
        space = gymnasium.spaces.Box(0, 1, env.observation_space.shape)
        return gymnasium.wrappers.TransformObservation(env, lambda obs: obs.astype("float32"), space)

    register_env(name, make)
    # A last convolution as large as its input is the dense layer. In the head, dueling would double it.
    filters = [(32, 8, 4), (64, 4, 2), (64, 3, 1), (512, 7, 1)] if name == "pong" else [(16, 3, 1), (128, 8, 1)]
    model = {"conv_filters": [[*layer, "valid"] for layer in filters], "head_fcnet_hiddens": []}
    return config.environment(name).rl_module(model_config=model)


def _rllib_dqn(work: Workload, capacity: int, runners: int) -> Any:
    from ray.rllib.algorithms.dqn import DQNConfig

    replay = {"type": "PrioritizedEpisodeReplayBuffer", "capacity": capacity, "alpha": 0.6, "beta": 0.4}
    return (
        DQNConfig()
        .env_runners(rollout_fragment_length=4)
        .training(
            train_batch_size_per_learner=work.batch,
            training_intensity=work.samples_per_insert / (runners + 1),  # it counts the idle local runner too
            n_step=3,
            double_q=True,
            dueling=True,
            num_steps_sampled_before_learning_starts=_WARM_UP,
            replay_buffer_config=replay,
        )
    )


def _rllib_ppo(work: Workload) -> Any:
    from ray.rllib.algorithms.ppo import PPOConfig

    return (
        PPOConfig()
        .env_runners(rollout_fragment_length=_PPO_STEPS)
        .training(
            train_batch_size_per_learner=work.envs * _PPO_STEPS,
            minibatch_size=work.batch,
            num_epochs=work.samples_per_insert,
        )
    )


def _rates(sampled: float, trained: float, start: float) -> dict[str, float]:
    return {
        "steps_per_s": float(sampled / (time.perf_counter() - start)),
        "samples_per_insert": float(trained / sampled),
    }


if __name__ == "__main__":
    peer, workload, layout, seconds = sys.argv[1:]
    measure = {"sb3": sb3_ppo if workload == "ppo" else sb3, "rllib": rllib}[peer]
    with tempfile.TemporaryDirectory() as os.environ["SB3_LOGDIR"]:
        print(json.dumps(measure(workload, layout, float(seconds))))
