"""Keeps a learner's networks fitted to the scales of the observations and rewards that arrive.

The trained, target and averaged modules are changed together, and in the same way on all learners.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rlpipe.algorithms.base import Algorithm
from rlpipe.algorithms.reward_unit import grow_unit
from rlpipe.learning.inputs import scalers_of_changed_inputs, usual_observations
from rlpipe.learning.readings import Readings
from rlpipe.learning.rewards import OUTLYING, FirstRewards, RewardSizes
from rlpipe.learning.trends import Trends
from rlpipe.networks.moments import Moments
from rlpipe.networks.scaling import Calibrated, scalers_in
from rlpipe.replay.feed import Feed, Sample
from rlpipe.replay.views import Batch
from rlpipe.sources.episodes import Episodes
from rlpipe.sources.goals import ACHIEVED, DESIRED
from rlpipe.spec.fragment import Fragment
from rlpipe.spec.group import Group

# The gap between two fits is this share of the env steps so far, but at most this many steps.
_GROWTH, _LONGEST_GAP = 0.1, 10_000
# If the largest recurring reward exceeds 100 reward units, the unit grows until that reward is 10 units.
_MOST_UNITS, _UNITS_AFTER_GROWTH = 100, 10
_FAR_FROM_1 = 1e3
_LARGEST_LIMIT = 1e33  # the highest reward limit, so that its multiples do not overflow float32
_SUMMED = 3  # when the first unit is chosen, an n-step sum counts as at most this many single rewards
_LOGGED_ROWS, _LOGGED_ROWS_AT_ONCE = 50_000, 256  # how many of a dataset's rows are used for its statistics
_LOGGED_RECURRENCES = 5  # in a dataset, a size is no outlier if this many rewards reach it
_STALE = "the scale of the {what} has changed for good, so the steps from before the change are no longer trained on"


class Scales:
    def __init__(self, algorithm: Algorithm, modules: list[nn.Module], group: Group) -> None:
        """The first of `modules` is the one that is trained."""
        self._algorithm, self._modules, self._group = algorithm, modules, group
        self.warnings: dict[str, str] = {}  # the first of each kind
        self.is_calibrated = self._rewards_have_shrunk = self._has_hindsight = False
        self._units: list[Any] = self._layers(lambda layer: algorithm.scales_rewards and hasattr(layer, "has_unit"))
        self._uncalibrated = [layer for layer in modules[0].modules() if isinstance(layer, Calibrated)]
        self._trends = {part.name: Trends(part) for part in algorithm.spec.parts if part.kind == "vector"}
        self._due, self._factor = 0.0, algorithm.outlier_factor
        self._agreed = (0.0, False)  # over all learners: the largest recurring reward, and `is_settled`
        self._fitted: tuple[float, bool] | None = None
        self._readings = self._make_readings()
        self.held_until = 0  # until this env step, statistics that were loaded with the weights stay fixed
        self.expect(1, [])

    def expect(self, num_envs: int, demonstrations: Sequence[np.ndarray]) -> None:
        """Call it before the first fragment, with the number of this learner's environments and the demonstrations.

        `demonstrations` holds the rewards of each demonstrated episode.
        """
        self._rewards, self._first_rewards = RewardSizes(num_envs, demonstrations), FirstRewards(demonstrations)

    def expect_hindsight(self, prize: float) -> None:
        """Prepare for hindsight relabelling. Call it after `expect`.

        Relabelled batches hold values that fragments may never show: achieved goals in the place of desired ones, and
        `prize`, the reward for reaching a goal. The statistics must cover those too.
        """
        self._has_hindsight = True
        self._rewards.allow(float(self._algorithm.learning_reward(np.array([prize], np.float32))[0]))

    @torch.no_grad()
    def fit_to_logs(self, episodes: Episodes) -> None:
        """Fit the scales to a dataset, for a run without fragments. Statistics loaded with the weights are kept."""
        order = np.random.default_rng(0).permutation(len(episodes.reward))[:_LOGGED_ROWS]
        for name, readings in self._readings.items():
            if name not in self._inherited:
                for steps in np.array_split(order, -(-len(order) // _LOGGED_ROWS_AT_ONCE)):
                    readings.observe(episodes.obs[name][episodes.rows[steps], None])
                self._warn("reading", readings.fit())
        self._readings = {}
        first = np.isin(np.arange(episodes.rows[-1] + 2), episodes.rows[episodes.starts])[:_LOGGED_ROWS, None]
        for name, trends in self._trends.items():
            self._warn("trend", trends.observe(episodes.obs[name][:_LOGGED_ROWS, None], first))
        sizes = np.abs(self._algorithm.learning_reward(episodes.reward))
        self._rewards.allow(usual := float(np.sort(sizes)[-_LOGGED_RECURRENCES:][0]))
        if self._algorithm.scales_rewards and 0 < OUTLYING * usual < sizes.max():
            self._warn(
                "reward",
                f"a logged reward has a size of {sizes.max():.6g}, and no size above {usual:.3g} recurs. Such a reward "
                "is clipped for learning",
            )

    def restart(self, env_steps: int, is_blank: bool) -> None:
        """Call it after weights were created or loaded. `is_blank` says that they are untrained and uncalibrated."""
        self._is_blank, self._rewards.earlier_steps = is_blank, env_steps
        self._limit = self._modules[0].get_buffer("reward_limit").item()
        self._inherited = {name for name, readings in self._readings.items() if readings.has_statistics}

    def observe(self, fragment: Fragment, feed: Feed) -> None:
        has_start = bool(fragment.first.any())
        for name, readings in self._readings.items():
            if name in self._inherited and self._algorithm.run_clock.env_steps < self.held_until:
                continue
            is_goal = self._has_hindsight and name == DESIRED
            obs = fragment.obs[name]
            readings.observe(np.concatenate([obs, fragment.obs[ACHIEVED]]) if is_goal else obs, has_start)
        for name, trends in self._trends.items():
            self._warn("trend", trends.observe(fragment.obs[name], fragment.first))
        self._warn("demonstrations", self._first_rewards.observe(fragment.reward, fragment.first & ~fragment.final))
        largest = self._rewards.observe(fragment.reward, fragment.final)
        feed.corrects_fully = self._rewards.has_jackpots
        if 0 < OUTLYING * (usual := max(self._limit / self._factor, self._rewards.large)) < abs(largest):
            self._warn(
                "reward",
                f"a step paid a reward of {largest:.6g}, and no size above {usual:.3g} has recurred so far. Such a "
                "reward is clipped for learning, until it recurs",
            )

    def status(self) -> list[float]:
        """The numbers that this learner shares with the others, for `agree`."""
        return [self._rewards.large, self._rewards.is_settled, self._rewards.stale_before is not None]

    def agree(self, statuses: Sequence[Sequence[float]]) -> None:
        large, is_settled, has_shrunk = zip(*statuses, strict=True)
        self._agreed, self._rewards_have_shrunk = (max(large), all(is_settled)), all(has_shrunk)

    def is_due(self, env_steps: int) -> bool:
        """False if `fit` would change nothing."""
        return self._agreed != self._fitted or (bool(self._readings) and env_steps >= self._due)

    @torch.no_grad()
    def fit(self, env_steps: int, feed: Feed) -> None:
        """Refit the scalers if that is due, and update the reward limit and unit. Call it between updates."""
        if env_steps >= self._due:
            self._due = env_steps + max(1, min(_GROWTH * env_steps, _LONGEST_GAP))
            for readings in self._readings.values():
                self._warn("reading", readings.fit())
        large, is_settled = self._fitted = self._agreed
        self._set_limit(max(self._limit, self._factor * large))
        if self._units and self._units[0].has_unit:
            self._follow(large, is_settled, feed)
        elif not self._units and self._algorithm.scales_rewards and not 1 / _FAR_FROM_1 < (large or 1) < _FAR_FROM_1:
            self._warn_of_unscaled_rewards(large)

    @property
    def has_changed(self) -> bool:
        """Whether the scale of the observations or the rewards has changed for good, so that `drop_stale` is due."""
        return self._rewards_have_shrunk or any(each.steps_since_change for each in self._readings.values())

    @torch.no_grad()
    def drop_stale(self, feed: Feed, version: int) -> None:
        """Stop training on the steps from before a change of scale.

        An on-policy feed then refuses weights older than `version`, so this version must not have been published yet.
        """
        for readings in self._readings.values():
            if readings.steps_since_change:
                feed.forget(readings.steps_since_change // self._group.size, version)
                readings.steps_since_change = None
                self._warn("stale", _STALE.format(what="observations"))
        if self._rewards_have_shrunk:
            feed.forget(self._rewards.steps - (self._rewards.stale_before or 0), version)
            limit, self._rewards.stale_before, self._fitted = self._factor * self._agreed[0], None, None
            for returns in self._layers(_holds_returns):
                returns.shrink(limit / self._limit)
            self._set_limit(limit)
            self._warn("stale", _STALE.format(what="rewards"))

    def limited(self, sample: Sample) -> Sample:
        """Clip the sample's outlying rewards in place. The replay keeps their true values, in case they recur."""
        # A batch's reward may be a sum over n steps.
        limit = self._limit * (1 + (getattr(self._algorithm.settings, "n_step", 1) - 1) / self._factor)
        # If all rewards so far have been costs, positive ones get a higher limit, so that a first success outweighs the
        # costs of reaching it.
        prize = self._rewards.has_only_costs * self._algorithm.first_prize_factor * self._limit / self._factor
        for batch in (sample.batch, sample.whole_round) if limit else ():
            if (reward := getattr(batch, "reward", None)) is not None:
                reward.clamp_(-limit, max(limit, prize))
        return sample

    @torch.no_grad()
    def calibrate(self, batch: Batch) -> None:
        """Calibrate the trained module's layers, and set the first reward unit. Call it until `is_calibrated`."""
        if self._uncalibrated:
            obs = usual_observations(batch)
            self._uncalibrated = [x for x in self._uncalibrated if not x.calibrate(obs, self._group, self._is_blank)]
        has_unit = not self._units or self._units[0].has_unit or self._set_first_unit(batch)
        self._is_blank, self.is_calibrated = False, bool(has_unit) and not self._uncalibrated

    def _make_readings(self) -> dict[str, Readings]:
        scalers = [scalers_in(module) for module in self._modules]
        if changed := scalers_of_changed_inputs(self._algorithm) if scalers[0] else []:
            self._warn(
                "changed",
                f"{type(self._algorithm).__name__}'s module changes {scalers[0][changed[0]].part.name} before "
                "its network gets it, so that leaf is scaled by its bounds and clipped at 10. Set "
                "network.normalize=false",
            )
        following = [x for each in scalers for place, x in enumerate(each) if place not in changed and not x.is_frozen]
        found = {part: [scaler for scaler in following if scaler.part == part] for part in self._algorithm.spec.parts}
        return {part.name: Readings(part, each, self._group) for part, each in found.items() if each}

    def _set_first_unit(self, batch: Any) -> bool:
        """Take the reward unit from this batch, and return False if all of its rewards are 0 on every learner.

        Waiting for a nonzero reward does no harm, since until then the true targets are 0 in any unit.
        """
        sizes = batch.reward.abs().clamp(max=_SUMMED * self._rewards.common or torch.inf)
        is_largest = self._algorithm.unit_is_largest_reward
        size = sizes.max() if is_largest else sizes.sum() / sizes.count_nonzero().clamp(min=1)
        if unit := max(self._group.gather([size.item()]))[0]:
            for holder in self._units:
                holder.reward_unit.fill_(unit)
                holder.has_unit.fill_(True)
            self._fitted = None  # so that the next fit compares this unit with the large reward
        return bool(unit)

    def _follow(self, large: float, is_settled: bool, feed: Feed) -> None:
        """Raise the reward unit if the recurring rewards have outgrown it, and lower it if it is far too large.

        The first happens when small step costs have set the unit, and a large reward is found later.
        """
        old = self._units[0].reward_unit.item()
        if large > _MOST_UNITS * old:
            feed.scale_priorities(old / (new := large / _UNITS_AFTER_GROWTH))
            for holder in self._units:
                grow_unit(holder, new)
        elif large and (old > OUTLYING * self._limit / self._factor or (is_settled and large < old / _MOST_UNITS)):
            for holder in self._units:  # we let the values shrink too, since preserving them would amplify their noise
                holder.reward_unit.fill_(large)

    def _set_limit(self, limit: float) -> None:
        self._limit = min(limit, _LARGEST_LIMIT)
        for module in self._modules:
            module.get_buffer("reward_limit").fill_(self._limit)

    def _warn_of_unscaled_rewards(self, large: float) -> None:
        if not self._layers(_holds_returns):
            self._warn(
                "unit",
                f"rewards reach {large:.3g}, and the module of {type(self._algorithm).__name__} has no reward unit to "
                "scale them by. Build on super().make_module(), or bring them near 1 in learning_reward",
            )

    def _warn(self, kind: str, message: str | None) -> None:
        if message:
            self.warnings.setdefault(kind, message)

    def _layers(self, is_wanted: Callable[[nn.Module], bool]) -> list[Any]:
        return [layer for module in self._modules for layer in module.modules() if is_wanted(layer)]


def _holds_returns(layer: nn.Module) -> bool:
    return isinstance(layer, Moments) and layer.is_of_rewards
