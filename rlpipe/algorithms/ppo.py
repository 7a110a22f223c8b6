"""PPO (Schulman et al., 2017) and A2C (Mnih et al., 2016): an actor and a critic on GAE advantages."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.algorithms.actor_critic import ActorCritic, PPOSettings, RecurrentActorCritic, in_reward_units
from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.modules import make_module
from rlpipe.algorithms.on_policy import OnPolicy
from rlpipe.algorithms.standstill import Standstill
from rlpipe.networks.choices import forbid, mask_of
from rlpipe.networks.distributions import policy_over
from rlpipe.networks.moments import Moments
from rlpipe.ops import approximate_kl, clipped_surrogate, lambda_return, truncated_surrogate
from rlpipe.replay.rollouts import Rollouts, Steps
from rlpipe.spec.config import Experiment, NetworkConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.group import Group
from rlpipe.spec.spaces import EnvSpec

_VALUE_MEMORY = 20  # the number of rounds that the running statistics of the returns cover
_SMALLEST_ADVANTAGE_SCALE = 0.5  # as a share of the returns' standard deviation
_ROWS_FOR_MEAN_ERROR = 512


class PPO(OnPolicy[PPOSettings, ActorCritic]):
    """PPO, on `Steps` whose notes are `log_prob`, `advantage` and `return`.

    `module(obs)` gives the logits or means `[B, A]`, and the values `[B]`, which are standardised by `module.returns`.
    With `algorithm.core` its batches are `Rollouts`, and `module.unroll(batch)` gives `[T, B, A]` and `[T, B]`.
    """

    settings_type = PPOSettings
    traceable = factored_actions = True
    has_critic = reads_global_state = True
    unit_is_largest_reward = False

    def __init__(self, settings: PPOSettings, spec: EnvSpec, network: NetworkConfig) -> None:
        super().__init__(settings, spec, network)
        self._standstill = Standstill()
        if settings.core is not None:
            self.reads_reward = settings.feed_reward
            with torch.random.fork_rng(devices=[]):  # the size of a core's state is known only once it is built
                self.state_size, self.time_major = RecurrentActorCritic(settings, spec, network).core.state_size, True

    def make_module(self) -> ActorCritic:
        return (RecurrentActorCritic if self.settings.core else ActorCritic)(self.settings, self.spec, self.network)

    def check(self, config: Experiment) -> None:
        super().check(config)
        if self.settings.core and not isinstance(make_module(self), RecurrentActorCritic):
            raise ConfigError(
                f"{type(self).__name__} makes a module of its own, which would ignore algorithm.core.\n"
                "Leave that null, or build on super().make_module()."
            )

    def learning_reward(self, reward: np.ndarray) -> np.ndarray:
        return reward.clip(-1, 1) if self.settings.clip_rewards else reward

    def decide(self, module: ActorCritic, inputs: Inputs) -> Decision[Tensor]:
        if isinstance(module, RecurrentActorCritic):
            output, value, state = module.step(inputs)
        else:
            (output, value), state = module(inputs.obs), inputs.state
        output, value = forbid(output, inputs.action_mask), in_reward_units(value, module.returns)
        spread = {} if module.log_std is None else {"log_std": module.log_std.expand(output.shape[0], -1)}
        greedy = policy_over(self.spec.actions, output, spread.get("log_std")).mode()
        return Decision(greedy, value, state, {"output": output, **spread})

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        extras = {name: torch.from_numpy(extra) for name, extra in decision.extras.items()}
        policy = policy_over(self.spec.actions, extras["output"], extras.get("log_std"))
        # The action is stored unclipped, so that it matches its log-probability. The environment gets it clipped.
        action = policy.sample(rng)
        return action.numpy(), {"log_prob": policy.log_prob(action).numpy(), "value": decision.value}

    def annotate(self, rows: Mapping[str, Tensor], next_value: Tensor) -> dict[str, Tensor]:
        value = torch.cat([rows["value"], next_value[None]])  # [T + 1, B]
        discount = self.settings.gamma * ~rows["terminated"]
        target = lambda_return(rows["reward"], discount, value, self.settings.gae_lambda, rows["final"])
        return {"log_prob": rows["log_prob"], "return": target, "advantage": target - rows["value"]}

    def take_in(self, module: ActorCritic, rows: Arrays) -> Arrays:
        if self.spec.actions.num_continuous:  # a continuous action's entropy has no upper limit
            return {}
        is_step = ~rows["final"]
        factor = self._standstill.observe(rows["reward"][is_step], rows["terminated"][is_step])
        for part in module.modules():  # a subclass may have wrapped the module, or made another
            if isinstance(part, ActorCritic):
                part.entropy_factor.fill_(factor)
        return {"entropy_factor": np.array(factor)}

    @torch.no_grad()
    def begin_round(self, module: ActorCritic, batch: Steps | Rollouts, group: Group) -> None:
        steps = batch if isinstance(batch, Steps) else batch.steps()
        module.advantages.update(steps.notes["advantage"], group, memory=0)
        targets = Moments().to(steps.action.device)
        targets.update(steps.notes["return"], group)
        module.explained_variance.copy_(1 - (module.advantages.std / targets.std).square())
        returns = module.returns
        std, is_first = returns.std.clone(), not returns.count
        returns.update(steps.notes["return"], group, _VALUE_MEMORY)
        # As in PopArt (van Hasselt et al., 2016), rescale the weights to preserve the differences between values.
        if not is_first:
            module.value.weight.mul_(std / returns.std)
        # Correct the critic's mean error directly in its bias. If the weights had to learn a falling mean, the values
        # of rarely visited states would drop most, and the policy would avoid those states.
        error = Moments().to(steps.action.device)
        error.update(self._some_value_errors(module, batch), group)
        module.value.bias.add_(error.mean)
        # Until a reward tells actions apart, the advantages are only the critic's noise. Normalising would amplify that
        # noise and end exploration, so their scale has a lower bound.
        module.advantages.std.clamp_(min=_SMALLEST_ADVANTAGE_SCALE * returns.std)

    def loss(self, module: ActorCritic, target: ActorCritic, batch: Steps | Rollouts, weights: Tensor) -> Loss:
        settings = self.settings
        output, value = module.unroll(batch) if isinstance(batch, Rollouts) else module(batch.obs)
        policy = policy_over(self.spec.actions, forbid(output, mask_of(self.spec, batch.obs)), module.log_std)
        log_prob = policy.log_prob(batch.action)  # [B] or [T, B], as are all below
        log_ratio, clip = log_prob - batch.notes["log_prob"], settings.clip_param
        value_target, advantage = self._targets(module, batch, value, log_ratio)
        mean, count = _mean_over_steps(batch)
        if clip is None:
            policy_loss = -mean(truncated_surrogate(log_prob, log_ratio, module.advantages(advantage)))
        else:
            policy_loss = -mean(clipped_surrogate(log_ratio, module.advantages(advantage), clip))
        value_loss = mean(nn.functional.mse_loss(value, module.returns(value_target), reduction="none"))
        entropy = mean(policy.entropy())
        bonus = settings.entropy_coeff * getattr(module, "entropy_factor", 1) * entropy
        total = policy_loss + settings.vf_loss_coeff * value_loss - bonus

        metrics = {"policy_loss": policy_loss, "vf_loss": value_loss, "entropy": entropy}
        metrics |= {"kl": mean(approximate_kl(log_ratio)), "explained_variance": module.explained_variance}
        if clip is not None:
            metrics["clip_fraction"] = mean((log_ratio.expm1().abs() > clip).float())
        return Loss(total, metrics=metrics, count=count)

    def _targets(
        self, module: ActorCritic, batch: Steps | Rollouts, value: Tensor, log_ratio: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The critic's targets and the actions' advantages, in units of reward."""
        return batch.notes["return"], batch.notes["advantage"]

    def _some_value_errors(self, module: ActorCritic, batch: Steps | Rollouts) -> Tensor:  # [N], standardised
        stride = -(-batch.env_steps // _ROWS_FOR_MEAN_ERROR)
        if isinstance(batch, Steps):
            value = module({name: x[::stride] for name, x in batch.obs.items()})[1]
            return module.returns(batch.notes["return"][::stride]) - value
        (few,) = batch.split(np.flatnonzero((~batch.final).any(0).cpu())[::stride], 1)
        output, value = module.unroll(few)
        policy = policy_over(self.spec.actions, forbid(output, mask_of(self.spec, few.obs)), module.log_std)
        target, _ = self._targets(module, few, value, policy.log_prob(few.action) - few.notes["log_prob"])
        return (module.returns(target) - value)[~few.final]


class A2C(PPO):
    """PPO with other defaults: one pass over each round, with no clipping."""

    traceable = True


def _mean_over_steps(batch: Steps | Rollouts) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
    """A function that averages over the batch's steps, and the number of steps if that is not the batch's size.

    Final rows are left out, since an episode's last observation is not a step.
    """
    if not isinstance(batch, Rollouts):
        return torch.mean, None
    count = (~batch.final).sum().clamp(min=1)
    return lambda x: x.masked_fill(batch.final, 0).sum() / count, count
