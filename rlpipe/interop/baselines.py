"""RLlib's own algorithms as baselines. RLlib does the training; these classes configure it and act with its modules."""

import contextlib
import importlib
import logging
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from rlpipe.algorithms.base import BaseAlgorithm, Decision, Inputs, Settings
from rlpipe.interop.rllib.env import Features, spaces_for
from rlpipe.spec.config import Experiment, NetworkConfig, ReplayConfig
from rlpipe.spec.errors import ConfigError, suggest
from rlpipe.spec.section import Count, Fraction, NonNegative, Positive
from rlpipe.spec.spaces import BoxActions, DiscreteActions, EnvSpec

_REPLAY_OVERHEAD_BYTES = 400  # a guess at the Python objects that RLlib keeps for each step


class BaselineSettings(Settings):
    """The settings of every RLlib baseline.

    Attributes:
        average_over_updates: It must be `null`, because the baselines keep no average of their weights.
        options: Any other attributes of RLlib's config, as in `+algorithm.options.double_q=false`.
    """

    average_over_updates: None = None
    options: dict[str, Any]


class DQNSettings(BaselineSettings):
    """The settings of RLlib's DQN.

    Attributes:
        n_step: The steps of real reward in a target.
        target_network_update_freq: The env steps between two copies to the target network.
        final_epsilon: The final chance of a random action.
        epsilon_steps: The env steps over which the chance of a random action falls from 1 to `final_epsilon`.
    """

    n_step: Count
    target_network_update_freq: Count
    final_epsilon: Fraction
    epsilon_steps: Count


class SACSettings(BaselineSettings):
    """The settings of RLlib's SAC.

    Attributes:
        n_step: The steps of real reward in a target.
        tau: The fraction of the way that the target networks move towards the trained ones at each update.
        initial_alpha: The initial weight of the entropy bonus against the reward.
    """

    n_step: Count
    tau: Fraction
    initial_alpha: Positive


class IMPALASettings(BaselineSettings):
    """The settings of RLlib's IMPALA, which its PPO has too.

    Attributes:
        vf_loss_coeff: The weight of the critic's loss.
        entropy_coeff: The weight of the entropy bonus.
    """

    vf_loss_coeff: NonNegative
    entropy_coeff: NonNegative


class PPOSettings(IMPALASettings):
    """The settings of RLlib's PPO.

    Attributes:
        train_batch_size: The env steps in a round.
        num_epochs: The passes over each round.
        gae_lambda: The lambda of the advantage estimates (GAE).
        clip_param: How far an action's probability ratio may move from 1 before the loss stops pushing it.
        vf_clip_param: The cap on the critic's squared error. A larger error gives no gradient.
    """

    train_batch_size: Count
    num_epochs: Count
    gae_lambda: Fraction
    clip_param: Positive
    vf_clip_param: Positive


S = TypeVar("S", bound=BaselineSettings)


@contextlib.contextmanager
def quiet_rllib() -> Iterator[None]:
    """Silence RLlib, which warns about its own deprecations and logs every error that it also raises."""
    with warnings.catch_warnings(action="ignore"):
        import ray.rllib  # noqa: F401  # importing it sets up its logger

        loggers = {logger: logger.level for logger in map(logging.getLogger, ["ray", "ray.rllib"])}
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)


class Baseline(BaseAlgorithm[S, nn.Module]):
    workers = "rlpipe.interop.rllib.workers.make_workers"
    name: ClassVar[str]  # the algorithm's name in RLlib

    def __init__(self, settings: S, spec: EnvSpec, network: NetworkConfig) -> None:
        super().__init__(settings, spec, network)
        self.features = Features(spec, network)
        if spec.action_mask or not isinstance(spec.actions, DiscreteActions | BoxActions):
            what = "action masks" if spec.action_mask else "Tuple, Dict or factored actions"
            cure = ", or env.action_mask=null" if spec.action_mask else ""
            raise ConfigError(f"RLlib's {self.name} takes no {what} here.\nTry algorithm=ppo{cure}.")
        self.discrete = isinstance(spec.actions, DiscreteActions)

    @abstractmethod
    def attributes(self) -> dict[str, Any]:
        """The attributes of RLlib's config that follow from the `algorithm` settings."""

    def run_attributes(self, config: Experiment) -> dict[str, Any]:
        """The attributes of RLlib's config that follow from the other config groups."""
        return {"rollout_fragment_length": config.cluster.rollout_fragment_length}

    @abstractmethod
    def choose(self, module: Any, obs: Tensor) -> tuple[Tensor, Tensor]:  # [B, ...] -> [B] or [B, D], [B]
        """The greedy action and its value."""

    def rllib_config(self, run: Experiment | None = None) -> Any:
        package = importlib.import_module(f"ray.rllib.algorithms.{self.name.lower()}")
        config, settings = getattr(package, f"{self.name}Config")(), self.settings
        known = [name for name in dir(config) if not name.startswith("_")]
        for name in settings.options.keys() - known:
            raise ConfigError(f"algorithm.options.{name} is not in RLlib's {self.name}Config.\n{suggest(name, known)}")
        options = dict(settings.options)
        config.rl_module(model_config=self._model_config() | options.pop("model_config", {}))
        attributes = {
            "lr": settings.lr,
            "gamma": settings.gamma,
            "train_batch_size_per_learner": settings.batch_size,
            "grad_clip": settings.max_grad_norm,
            "normalize_actions": False,  # our environments scale and clip them
            "num_learners": 0,  # RLlib then learns in the calling process, which is rlpipe's learner
            "num_gpus": 0,
            "num_env_runners": 0,
        }
        attributes |= self.attributes()
        if run:
            attributes |= {
                "num_env_runners": run.cluster.num_env_runners if run.cluster.runtime == "ray" else 0,
                "num_envs_per_env_runner": run.cluster.num_envs_per_env_runner,
                **self.run_attributes(run),
            }
        return config.update_from_dict(attributes | options)

    def check(self, config: Experiment) -> None:
        if config.replay.enabled != isinstance(self, _Replaying):
            verb = "cannot learn" if config.replay.enabled else "learns"
            raise ConfigError(f"RLlib's {self.name} {verb} from a replay.\nLeave replay= out.")
        if config.cluster.num_learners > 1:
            raise ConfigError(f"RLlib's {self.name} runs with one learner here.\nUse cluster.num_learners=1.")
        has_own_filters = self.network.pooled_filters or self.network.keypoints
        if self.network.target or has_own_filters or self.network.encoder not in ("auto", "mlp"):
            raise ConfigError(
                f"RLlib's {self.name} builds its own networks, and takes none of ours or yours.\n"
                "Use network=auto, with network.hidden and network.conv_filters."
            )
        with self._refusals():
            self.rllib_config(config).validate()

    def make_module(self) -> nn.Module:
        with self._refusals():
            observations, actions = spaces_for(self.spec, self.features)
            config = self.rllib_config().environment(observation_space=observations, action_space=actions)
            return config.get_rl_module_spec(inference_only=False).build()

    def decide(self, module: nn.Module, inputs: Inputs) -> Decision[Tensor]:
        return Decision(*self.choose(module, self.features(inputs.obs)), inputs.state)

    def _model_config(self) -> dict[str, Any]:
        network = self.network
        model: dict[str, Any] = {"head_fcnet_hiddens": list(network.head_hidden)}
        if network.hidden is not None:
            model["head_fcnet_hiddens" if self.features.is_image else "fcnet_hiddens"] = list(network.hidden)
            model["fusionnet_hiddens"] = network.hidden[-1:]  # where SAC's critics join observation and action
        if network.conv_filters is not None:
            model["conv_filters"] = [list(layer) for layer in network.conv_filters]
        elif self.features.is_image:
            from ray.rllib.models.utils import get_filter_config

            try:
                get_filter_config(self.features.shape)
            except ValueError:  # RLlib has default filters for only a few image sizes
                halvings = max(1, round(math.log2(min(self.features.shape[:2]) / 5)))
                model["conv_filters"] = [[min(16 << layer, 64), 3, 2] for layer in range(halvings)]
        return model

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            with quiet_rllib():
                yield
        except (ValueError, TypeError, AttributeError, AssertionError, NotImplementedError) as error:
            # When a module fails to build, RLlib falls back to a deprecated path and reports that path's error. The
            # real cause is the exception's context.
            reason = str(error.__context__ or error).strip().partition("\n")[0]
            raise ConfigError(f"RLlib's {self.name} refuses this run: {reason}") from error


class _Replaying(Baseline[S]):
    def run_attributes(self, config: Experiment) -> dict[str, Any]:
        replay, runners = config.replay, config.cluster.num_env_runners if config.cluster.runtime == "ray" else 0
        buffer: dict[str, Any] = {"type": "EpisodeReplayBuffer", "capacity": replay.capacity}
        if replay.prioritized:
            buffer |= {"type": "PrioritizedEpisodeReplayBuffer", "alpha": replay.alpha, "beta": replay.beta}
        return super().run_attributes(config) | {
            "replay_buffer_config": buffer,
            "num_steps_sampled_before_learning_starts": replay.learning_starts,
            # RLlib counts its idle local runner among those that sample.
            "training_intensity": (replay.samples_per_insert or 0) * max(runners, 1) / (runners + 1) or None,
        }

    def rllib_config(self, run: Experiment | None = None) -> Any:
        config = super().rllib_config(run)
        if not isinstance(kind := config.replay_buffer_config["type"], str):  # SAC accepts a buffer only by name
            config.replay_buffer_config["type"] = kind.__name__
        return config

    def replay_bytes_per_step(self, replay: ReplayConfig) -> int:
        return 4 * math.prod(self.features.shape) + _REPLAY_OVERHEAD_BYTES

    def check(self, config: Experiment) -> None:
        replay = config.replay
        if replay.enabled and replay.capacity < replay.learning_starts:
            raise ConfigError(
                f"replay.capacity={replay.capacity} is smaller than the warm-up, "
                f"replay.learning_starts={replay.learning_starts}.\nRaise the first or lower the second."
            )
        super().check(config)


class DQN(_Replaying[DQNSettings]):
    name, settings_type = "DQN", DQNSettings

    def attributes(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "n_step": settings.n_step,
            "target_network_update_freq": settings.target_network_update_freq,
            "epsilon": [(0, 1.0), (settings.epsilon_steps, settings.final_epsilon)],
        }

    def make_module(self) -> nn.Module:
        if not self.discrete:
            raise ConfigError("RLlib's DQN needs discrete actions, and these are a Box.\nTry algorithm=rllib_sac.")
        return super().make_module()

    def choose(self, module: Any, obs: Tensor) -> tuple[Tensor, Tensor]:
        q = module.compute_q_values({"obs": obs})["qf_preds"]  # [B, A]
        return q.argmax(-1), q.amax(-1)


class SAC(_Replaying[SACSettings]):
    name, settings_type = "SAC", SACSettings

    def attributes(self) -> dict[str, Any]:
        rates = {"lr": None} | dict.fromkeys(["actor_lr", "critic_lr", "alpha_lr"], self.settings.lr)
        return rates | self.settings.model_dump(include={"n_step", "tau", "initial_alpha"})

    def choose(self, module: Any, obs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = module.forward_inference({"obs": obs})["action_dist_inputs"]
        if self.discrete:
            action = outputs.argmax(-1)
            return action, module.compute_q_values({"obs": obs}, squeeze=False).gather(1, action[:, None])[:, 0]
        action = outputs.chunk(2, -1)[0].tanh()
        return action, module.compute_q_values({"obs": obs, "actions": action})


class _ActorCritic(Baseline[S]):
    def choose(self, module: Any, obs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = module.forward_inference({"obs": obs})["action_dist_inputs"]
        return outputs.argmax(-1) if self.discrete else outputs.chunk(2, -1)[0], module.compute_values({"obs": obs})


class IMPALA(_ActorCritic[IMPALASettings]):
    name, settings_type = "IMPALA", IMPALASettings

    def attributes(self) -> dict[str, Any]:
        # Without a timeout, IMPALA busy-waits for its runners, and takes the cores that they need.
        return self.settings.model_dump(include={"vf_loss_coeff", "entropy_coeff"}) | {
            "timeout_s_sampler_manager": 0.02
        }


class PPO(_ActorCritic[PPOSettings]):
    name, settings_type = "PPO", PPOSettings

    def attributes(self) -> dict[str, Any]:
        settings = self.settings
        same = settings.model_dump(
            include={"vf_loss_coeff", "entropy_coeff", "num_epochs", "clip_param", "vf_clip_param"}
        )
        return same | {
            "train_batch_size_per_learner": settings.train_batch_size,
            "minibatch_size": settings.batch_size,
            "lambda_": settings.gae_lambda,
        }

    def run_attributes(self, config: Experiment) -> dict[str, Any]:
        return {}  # the train batch sets the fragments' length
