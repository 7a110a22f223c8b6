"""IMPALA (Espeholt et al., 2018): an actor and a critic that learn from fragments as they come, with V-trace."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rlpipe.algorithms.actor_critic import ActorCritic, in_reward_units
from rlpipe.algorithms.ppo import PPO
from rlpipe.ops import v_trace
from rlpipe.replay.rollouts import Rollouts, Steps
from rlpipe.spec.config import ClusterConfig


class IMPALA(PPO):
    """IMPALA, on `Rollouts`. It has PPO's settings and module, but computes its V-trace targets in the learner."""

    traceable = time_major = True

    def annotate(self, rows: Mapping[str, Tensor], next_value: Tensor) -> dict[str, Tensor]:
        """Add the value to bootstrap from. PPO's returns and advantages serve only for normalisation and metrics."""
        return super().annotate(rows, next_value) | {"last_value": next_value.expand_as(rows["value"]).clone()}

    def fragments_per_round(self, cluster: ClusterConfig, num_learners: int) -> int:
        """A round is the next few fragments from any runners, so that no runner has to wait for another."""
        # The steps in a round if each learner takes one fragment.
        steps = cluster.num_envs_per_env_runner * cluster.rollout_fragment_length * num_learners
        return max(1, self.settings.batch_size // steps)

    @torch.no_grad()
    def _targets(
        self, module: ActorCritic, batch: Steps | Rollouts, value: Tensor, log_ratio: Tensor
    ) -> tuple[Tensor, Tensor]:  # [T, B] each
        assert isinstance(batch, Rollouts)
        values = torch.cat([in_reward_units(value, module.returns), batch.notes["last_value"][-1:]])  # [T + 1, B]
        discount = self.settings.gamma * ~batch.terminated
        return v_trace(batch.reward, discount, values, log_ratio, self.settings.gae_lambda, batch.final)
