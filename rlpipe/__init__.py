"""Distributed deep reinforcement learning that converges, from one command.

The names in `__all__` are the public interface. Everything below them may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlpipe import ops as ops
    from rlpipe.algorithms.agent57 import Agent57 as Agent57
    from rlpipe.algorithms.apex_dpg import ApexDPG as ApexDPG
    from rlpipe.algorithms.apex_dqn import ApexDQN as ApexDQN
    from rlpipe.algorithms.base import Decision as Decision
    from rlpipe.algorithms.base import Inputs as Inputs
    from rlpipe.algorithms.base import Loss as Loss
    from rlpipe.algorithms.bc import BC as BC
    from rlpipe.algorithms.impala import IMPALA as IMPALA
    from rlpipe.algorithms.iql import IQL as IQL
    from rlpipe.algorithms.off_policy import OffPolicy as OffPolicy
    from rlpipe.algorithms.offline import Offline as Offline
    from rlpipe.algorithms.on_policy import OnPolicy as OnPolicy
    from rlpipe.algorithms.ppo import A2C as A2C
    from rlpipe.algorithms.ppo import PPO as PPO
    from rlpipe.algorithms.r2d2 import R2D2 as R2D2
    from rlpipe.algorithms.sac import SAC as SAC
    from rlpipe.api.export import export_onnx as export_onnx
    from rlpipe.api.train import Result as Result
    from rlpipe.api.train import resume as resume
    from rlpipe.api.train import train as train
    from rlpipe.api.trainable import Trainable as Trainable
    from rlpipe.collector.collector import Collector as Collector
    from rlpipe.networks.custom import Network as Network
    from rlpipe.networks.custom import make_network as make_network
    from rlpipe.networks.recurrent import Core as Core
    from rlpipe.replay.hindsight import HindsightView as HindsightView
    from rlpipe.replay.rollouts import Rollouts as Rollouts
    from rlpipe.replay.rollouts import Steps as Steps
    from rlpipe.replay.sequences import Sequences as Sequences
    from rlpipe.replay.views import Transitions as Transitions
    from rlpipe.runtime.policy import Policy as Policy
    from rlpipe.runtime.policy import load_policy as load_policy
    from rlpipe.spec.callback import Callback as Callback
    from rlpipe.spec.callback import Run as Run
    from rlpipe.spec.errors import ConfigError as ConfigError
    from rlpipe.spec.errors import RunError as RunError
    from rlpipe.spec.fragment import Column as Column
    from rlpipe.spec.reports import Evaluation as Evaluation
    from rlpipe.spec.reports import Score as Score
    from rlpipe.spec.spaces import EnvSpec as EnvSpec

    __version__: str

# Loaded on first use, so that each worker pays only for the libraries that it needs.
_HOMES = {
    "A2C": "algorithms.ppo",
    "Agent57": "algorithms.agent57",
    "ApexDPG": "algorithms.apex_dpg",
    "SAC": "algorithms.sac",
    "ApexDQN": "algorithms.apex_dqn",
    "BC": "algorithms.bc",
    "Callback": "spec.callback",
    "Collector": "collector.collector",
    "Column": "spec.fragment",
    "ConfigError": "spec.errors",
    "Core": "networks.recurrent",
    "Decision": "algorithms.base",
    "EnvSpec": "spec.spaces",
    "Evaluation": "spec.reports",
    "HindsightView": "replay.hindsight",
    "IMPALA": "algorithms.impala",
    "IQL": "algorithms.iql",
    "Inputs": "algorithms.base",
    "Loss": "algorithms.base",
    "Network": "networks.custom",
    "OffPolicy": "algorithms.off_policy",
    "Offline": "algorithms.offline",
    "OnPolicy": "algorithms.on_policy",
    "PPO": "algorithms.ppo",
    "Policy": "runtime.policy",
    "R2D2": "algorithms.r2d2",
    "Result": "api.train",
    "Rollouts": "replay.rollouts",
    "Run": "spec.callback",
    "RunError": "spec.errors",
    "Score": "spec.reports",
    "Sequences": "replay.sequences",
    "Steps": "replay.rollouts",
    "Trainable": "api.trainable",
    "Transitions": "replay.views",
    "export_onnx": "api.export",
    "load_policy": "runtime.policy",
    "make_network": "networks.custom",
    "resume": "api.train",
    "train": "api.train",
}

__all__ = [*_HOMES, "ops"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("rlpipe.ops")
    if name == "__version__":
        return import_module("importlib.metadata").version("rlpipe")
    if name not in _HOMES:
        raise AttributeError(f"module 'rlpipe' has no attribute {name!r}")
    return getattr(import_module(f"rlpipe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
