"""Agent57 (Badia et al., 2020): R2D2 for a family of J policies, from one that exploits to one that is only curious.

Every policy has an extrinsic and an intrinsic value, and all of them learn from all data (Kapturowski et al., 2022).
"""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from rlpipe.algorithms.bandit import Bandit
from rlpipe.algorithms.base import Decision, Inputs, Loss
from rlpipe.algorithms.q_learning import is_current
from rlpipe.algorithms.r2d2 import R2D2, R2D2Settings, RecurrentQ
from rlpipe.networks.choices import forbid, mask_of
from rlpipe.networks.layers import Dense, ValueHead
from rlpipe.networks.novelty import Cells, EpisodicNovelty, LifelongNovelty, StepRuns
from rlpipe.networks.transfers import LateDownloads, upload
from rlpipe.ops.losses import sequence_priority
from rlpipe.replay.sequences import Sequences
from rlpipe.spec.config import NetworkConfig
from rlpipe.spec.fragment import Arrays, Column, under
from rlpipe.spec.section import Count, Fraction, Positive
from rlpipe.spec.spaces import EnvSpec

_WEIGHT_OF_COSTS = 1e-3  # the weight of one reward unit relative to the bonus, until a positive reward recurs
_RARE_END = 2  # the least lifelong novelty at which an episode's end counts as rare; a typical step has 1
# Terminations count as frequent if more than this share of the most curious policy's recent steps had one. The other
# policies do not count, because they end their episodes on purpose once they have learnt to reach a goal.
_FREQUENT_ENDS, _RECENT_STEPS = 0.01, 5_000
# A lower bound on the deviation of the bandit's returns. Without it, small step costs would fix the bandit's choice
# before any positive reward is found.
_LEAST_DEVIATION = 0.1


class Agent57Settings(R2D2Settings):
    """The settings of Agent57's family of policies, which range from no curiosity to the most.

    Attributes:
        num_policies: The number of policies in the family. The dashboard draws the first four.
        curiosity: The last policy's weight on its intrinsic value. The weights are evenly spaced from 0, in the first
            policy, to this.
        curious_gamma: The last policy's discount, where `gamma` is the first one's. The horizons between them are
            evenly spaced on a log scale.
        bonus_scale: The intrinsic reward for a novelty bonus of 1.
        bandit_window: The number of recent episodes by which the bandit chooses a policy for the next one.
        bandit_epsilon: The share of the bandit's choices that are random.
    """

    num_policies: Annotated[Count, Field(ge=2, le=64)]
    curiosity: Fraction
    curious_gamma: Fraction
    bonus_scale: Positive
    bandit_window: Count
    bandit_epsilon: Fraction


class FamilyHead(ValueHead):
    def __init__(
        self, size: int, shape: tuple[int, int], net: NetworkConfig, dueling: bool, is_extrinsic: bool
    ) -> None:
        super().__init__()
        self.shape, self.dueling, self.is_extrinsic = (shape[0], shape[1] + dueling), dueling, is_extrinsic
        self.hidden = Dense(sizes := [size, *net.head_hidden], net.layer_norm)
        self.output = nn.Linear(sizes[-1], self.shape[0] * self.shape[1])
        for parameter in self.output.parameters():  # zeros, so that initial noise does not outweigh the bonus
            nn.init.zeros_(parameter)

    def outputs(self) -> list[nn.Linear]:
        """Only the extrinsic head is rescaled with the reward unit, since the bonus is not measured in that unit."""
        return [self.output] if self.is_extrinsic else []

    def forward(self, features: Tensor, mask: Tensor | None) -> Tensor:  # [..., F], [..., A] -> [..., J, A]
        outputs = self.output(self.hidden(features)).unflatten(-1, self.shape)
        if not self.dueling:
            return outputs
        advantage, value = outputs[..., :-1], outputs[..., -1:]
        if mask is None:
            return value + advantage - advantage.mean(-1, keepdim=True)
        return value + advantage - (advantage * (mask / mask.sum(-1, keepdim=True)).unsqueeze(-2)).sum(-1, keepdim=True)


class FamilyQ(RecurrentQ):
    place: Tensor
    reward_weight: Tensor
    end_rate: Tensor

    def __init__(self, settings: Agent57Settings, spec: EnvSpec, net: NetworkConfig) -> None:
        super().__init__(settings, spec, net)
        shape = settings.num_policies, self.num_actions
        self.head, self.intrinsic_head = (FamilyHead(self.size, shape, net, settings.dueling, e) for e in (True, False))
        self.cells, self.lifelong = Cells(spec, net), LifelongNovelty()
        self.bandit = Bandit(settings.num_policies, settings.bandit_window)
        # The weight of the extrinsic value relative to the intrinsic one. It is set so that the largest recurring
        # reward counts as 1. Until a positive reward recurs it is small, so that step costs do not outweigh curiosity.
        self.register_buffer("reward_weight", torch.tensor(_WEIGHT_OF_COSTS))
        self.register_buffer("end_rate", torch.tensor(0.0))  # the share of the last policy's steps that terminated
        self.register_buffer("place", torch.linspace(0, 1, settings.num_policies), persistent=False)

    def embed(self, obs: dict[str, Tensor], prev_action: Tensor, prev_reward: Tensor) -> Tensor:  # [T, B, ...]
        return super().embed(self.cells.denoised(obs), prev_action, prev_reward)

    def values(self, features: Tensor, mask: Tensor | None) -> Tensor:  # [..., F], [..., A] -> [..., 2, J, A]
        return torch.stack([self.head(features, mask), self.intrinsic_head(features, mask)], -3)


class _Episodes:
    """A runner's record of each stream's current episode: its policy, its return so far, and the cells visited."""

    def __init__(self) -> None:
        self.policy, self.returns, self.novelty = np.zeros(0, np.int64), np.zeros(0), EpisodicNovelty()

    def include(self, streams: np.ndarray) -> None:  # [B]
        if (extra := int(streams.max(initial=-1)) + 1 - len(self.policy)) > 0:
            self.policy, self.returns = np.pad(self.policy, (0, extra)), np.pad(self.returns, (0, extra))
            self.novelty.grow(extra)


class Agent57(R2D2):
    """Agent57, on `Sequences`. Evaluations and exports play the first policy, which has no curiosity."""

    settings: Agent57Settings
    settings_type = Agent57Settings
    traceable = True
    # Agent57 may find a prize only once in a long while, so it clips that first reward far less than others do.
    first_prize_factor = 1e4

    def __init__(self, settings: Agent57Settings, spec: EnvSpec, network: NetworkConfig) -> None:
        super().__init__(settings, spec, network)
        self._episodes, self._runs, self._logged = _Episodes(), StepRuns(spec), LateDownloads()

    def make_module(self) -> FamilyQ:
        return FamilyQ(self.settings, self.spec, self.network)

    def extra_columns(self) -> dict[str, Column]:
        return {"policy": Column((), "int8"), "return": Column(), "cell": Column((), "int32"), "episodic": Column()}

    def mix(self, module: FamilyQ) -> Tensor:  # [2, J]
        """Each policy's weights on its extrinsic and its intrinsic value."""
        curiosity = self.settings.curiosity * module.place
        return torch.stack([1 - curiosity, curiosity])

    def discounts(self, module: FamilyQ) -> Tensor:  # [J]
        """Each policy's discount. The horizons 1 / (1 - discount) are spaced evenly on a log scale."""
        return 1 - (1 - self.settings.gamma) ** (1 - module.place) * (1 - self.settings.curious_gamma) ** module.place

    def mixed(self, module: FamilyQ, values: Tensor, mask: Tensor | None) -> Tensor:  # [..., 2, J, A] -> [..., J, A]
        extrinsic, intrinsic = (self.mix(module).unsqueeze(-1) * values).unbind(-3)
        q = extrinsic * module.reward_weight + intrinsic
        return forbid(q, None if mask is None else mask.unsqueeze(-2))

    def bonus(self, module: FamilyQ, cell: Tensor, episodic: Tensor) -> Tensor:  # [...] each
        """The novelty bonus of the step that led to each row. It uses the current counts, so it never goes stale."""
        return episodic * module.lifelong(cell)

    def decide(self, module: FamilyQ, inputs: Inputs) -> Decision[Tensor]:  # type: ignore[override]
        features, state = self._step(module, inputs)
        values = module.values(features, inputs.action_mask)
        q = self.mixed(module, values, inputs.action_mask)  # [B, J, A]
        greedy = self._values.greedy(q)
        extras = {
            "q": forbid(values[:, 0, 0], inputs.action_mask),
            "family_q": q,
            "family_greedy": greedy,
            "values": values,
            "cell": module.cells(inputs.obs),
            "chances": module.bandit.chances(self.settings.bandit_epsilon).expand(q.shape[0], -1),
            "first": (inputs.prev_action < 0).reshape(q.shape[0], -1)[:, 0],
            "reward": inputs.prev_reward,
        }
        return Decision(greedy[:, 0], self._plain(self._values.best(extras["q"])) * module.reward_unit, state, extras)

    def explore(
        self, decision: Decision[np.ndarray], rank: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, Arrays]:
        """The bandit picks a policy at the start of each episode, and that policy acts epsilon-greedily."""
        seen, first, episodes, rows = decision.extras, decision.extras["first"], self._episodes, np.arange(len(rank))
        streams = rows if decision.streams is None else decision.streams
        episodes.include(streams)
        if first.any():
            chances = seen["chances"][0].astype(float)
            episodes.policy[streams[first]] = rng.choice(len(chances), first.sum(), p=chances / chances.sum())
        policy, returns = episodes.policy[streams], (episodes.returns[streams] + seen["reward"]) * ~first
        episodes.returns[streams] = returns
        episodic = episodes.novelty.visit(seen["cell"], first, streams).astype("float32")
        greedy, q = (seen[name][rows, policy] for name in ("family_greedy", "family_q"))
        action, _ = super().explore(Decision(greedy, decision.value, decision.state, {"q": q}), rank, rng)
        notes = {"values": seen["values"], "family_greedy": seen["family_greedy"], "cell": seen["cell"].astype("int32")}
        return action, notes | {"policy": policy, "return": returns, "episodic": episodic}

    def take_in(self, module: FamilyQ, rows: Arrays) -> Arrays:  # type: ignore[override]
        if runs := self._runs.add(under("obs/", rows), rows["action"], rows["final"]):
            module.cells.fit(*runs)
        is_padding = rows["first"] & rows["final"]  # a padding row's notes are meaningless
        names = "reward", "first", "terminated", "final", *self.extra_columns()
        rows = {name: rows[name][~is_padding] for name in names}  # [N] each
        device = module.place.device  # a GPU has updates queued, so nothing below may synchronise with it
        cell, episodic = upload(rows["cell"], device), upload(rows["episodic"], device)
        if len(cell):
            module.lifelong.record(cell)
        if len(ends := rows["terminated"][~rows["final"] & (rows["policy"] == self.settings.num_policies - 1)]):
            weight = min(1, len(ends) / _RECENT_STEPS)
            module.end_rate.mul_(1 - weight).add_(weight * float(ends.mean()))
        policy, returns = rows["policy"][rows["final"]], rows["return"][rows["final"]]  # of the episodes that ended
        if len(prizes := rows["reward"][rows["reward"] > 0]):
            large = module.get_buffer("reward_limit") / self.outlier_factor
            has_recurred = large >= float(prizes.min())
            module.reward_weight.copy_(
                (module.reward_unit / large).clamp(max=1).where(has_recurred, module.reward_weight)
            )
        if len(policy):
            least = _LEAST_DEVIATION * module.reward_unit / module.reward_weight
            module.bandit.record(upload(policy, device), upload(returns, device), least)
        stepped_to = upload(np.flatnonzero(~rows["first"]), device)  # no step leads to a first row
        bonus = self.bonus(module, cell, episodic)[stepped_to]
        logged = self._logged.exchange({"bonus": bonus, "cells": module.lifelong.visits.count_nonzero()[None]})
        for j in range(self.settings.num_policies):
            logged |= {f"policy/{j}/share": policy == j, f"policy/{j}/episode_return_mean": returns[policy == j]}
        return logged

    def loss(self, module: FamilyQ, target: FamilyQ, batch: Sequences, weights: Tensor) -> Loss:  # type: ignore[override]
        length, mask = self.settings.sequence_length, mask_of(self.spec, batch.obs)
        mask = None if mask is None else mask[self.settings.burn_in :]
        values = module.values(features := self.unroll(module, batch), mask)  # [L + n, B, 2, J, A]
        with torch.no_grad():
            next_values = values if is_current(target) else target.values(self.unroll(target, batch), mask)
            greedy = self._values.greedy(self.mixed(module, values, mask))
        rows = {"action": batch.action, "reward": batch.reward, "terminated": batch.terminated, "final": batch.final}
        error = self.td_errors(module, values, next_values, greedy, rows | batch.notes)[:length]  # [L, B, 2, J]
        is_step = ~batch.final[:length]
        steps = is_step.sum()
        count = steps.new_full((), len(weights)) if self.settings.sum_over_time else steps
        shares = (weights * is_step / count)[..., None, None] * self.mix(module)
        total = self.penalty(error.flatten(), shares.flatten())
        total = total + self.reward_loss(module, batch, features, weights * is_step / count)
        q, intrinsic_q = (  # the first policy's extrinsic value, and the last policy's intrinsic value
            self._plain(self._values.of(values[:length, :, i, -i].detach(), batch.action[:length])) for i in (0, 1)
        )
        size = self._error_size(module, error.detach())
        metrics = {
            "q_mean": (q * is_step).sum() * module.reward_unit / steps,
            "intrinsic_q_mean": (intrinsic_q * is_step).sum() / steps,
            "td_error": (size * is_step).sum() / steps,
        }
        return Loss(total, sequence_priority(size, is_step, self.settings.priority_eta), metrics, count)

    def td_errors(
        self, module: FamilyQ, values: Tensor, next_values: Tensor, greedy: Tensor, rows: Mapping[str, Tensor]
    ) -> Tensor:
        """The double-Q TD errors `[T - 1, B, 2, J]`. Both of a policy's values bootstrap from its greedy action.

        Args:
            module: The module that is trained.
            values: `[T, B, 2, J, A]`, the module's action values.
            next_values: The target network's action values, of the same shape.
            greedy: `[T, B, J]`, each policy's greedy action.
            rows: `action`, `reward`, `cell`, `episodic`, `terminated` and `final`, `[T, B]` each.
        """

        def of(q: Tensor, action: Tensor) -> Tensor:  # [T, B, 2, J, A], [T, B, J or 1, ...] -> [T, B, 2, J]
            return self._values.of(q, action.unsqueeze(2).expand(*q.shape[:-1], *action.shape[3:]))

        q = of(values, rows["action"].unsqueeze(2))[:-1]
        with torch.no_grad():
            bonus = self.settings.bonus_scale * self.bonus(module, rows["cell"], rows["episodic"]).roll(-1, 0)
            reward = torch.stack([rows["reward"] / module.reward_unit, bonus], -1).unsqueeze(-1)
            # The intrinsic value bootstraps through a termination, or curious policies would avoid the goal. If
            # terminations are frequent, it does not bootstrap from a familiar last observation. Curious policies
            # would otherwise have no reason to stay alive.
            is_familiar = (module.lifelong(rows["cell"]).roll(-1, 0) < _RARE_END) & (module.end_rate > _FREQUENT_ENDS)
            terminated = torch.stack([rows["terminated"], rows["terminated"] & is_familiar], -1).unsqueeze(-1)
            final = rows["final"][..., None, None]
            target = self._target(reward, terminated, final, of(next_values, greedy), self.discounts(module))
            target = self.widen_gap(target, q, of(values, greedy)[:-1])
        return target - q

    def _first_errors(self, module: FamilyQ, rows: Mapping[str, Tensor]) -> Tensor:  # type: ignore[override]
        rows = {name: upload(x, module.place.device) for name, x in rows.items()}
        errors = self.td_errors(module, rows["values"], rows["values"], rows["family_greedy"], rows)
        return self._error_size(module, errors).cpu()

    def _error_size(self, module: FamilyQ, errors: Tensor) -> Tensor:  # [..., 2, J] -> [...]
        return (self.mix(module) * errors.abs()).sum(-2).mean(-1)
