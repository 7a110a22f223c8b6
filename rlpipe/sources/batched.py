"""The source for copies of a single-agent environment. It works on whole arrays, and never loops over the copies."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlpipe.sources.base import Actions, Source
from rlpipe.sources.info import numbers_of, successes
from rlpipe.sources.reading import RAW
from rlpipe.sources.restarts import CAUSE, CRASHED
from rlpipe.sources.vector import Outcome, Vector
from rlpipe.spec.calls import Call
from rlpipe.spec.lineup import SOLE, Lineup
from rlpipe.spec.spaces import MASK, EnvSpec, Observation
from rlpipe.spec.turns import Episodes, Numbers, Step, Turns


class Batched(Source):
    """A source in which each copy of the environment is one stream.

    Some simulators reset a copy within the step that ends its episode. Such a step becomes two steps of this source.
    The first has the last turns of the copies that are done, and the second has a turn for every copy.
    """

    lineup = Lineup()

    def __init__(
        self, vector: Vector, spec: EnvSpec | None, info_keys: Sequence[str] = (), final_info_keys: Sequence[str] = ()
    ) -> None:
        """If `spec` is None, the source ignores masks and successes, and `reset` cannot be given `episodes`."""
        self._vector, self._info_keys, self._final_info_keys = vector, info_keys, final_info_keys
        self.name, self.count = vector.name, vector.count
        self.specs = {SOLE: spec} if spec else {}
        self.spaces = {SOLE: (vector.env.single_observation_space, vector.env.single_action_space)}
        self.is_dense, self.is_batched = not vector.resets_at_once, not vector.copies
        self.assumes_next_step = not vector.declares_mode
        self._masked = spec if spec and spec.action_mask else None
        self._copy, self._seat = np.arange(self.count), np.zeros(self.count, int)
        self._none = np.zeros(self.count, bool)
        self._spreads = False

    @property
    def own_env(self) -> Any:
        return self._vector.copies[0].env.env if self._vector.copies else self._vector.env

    @property
    def own_info(self) -> Mapping[str, Any]:
        return self._vector.copies[0].whole_info if self._vector.copies else {}

    def reset(self, seed: int, episodes: int | None = None, most_steps: float = math.inf) -> Step:
        obs, self._rng, none = self._vector.reset(seed), np.random.default_rng(seed), self._none
        self._returns, self._lengths = np.zeros(self.count), np.zeros(self.count, int)
        self._playing = None if episodes is None else self._copy < episodes
        self._most_steps, self._lagging = most_steps, none
        self._cut_at: np.ndarray | None = None  # [B], the length at which each copy's episode is cut
        self._opening: Turns | None = None
        self._all = self._turns(obs, np.zeros(self.count), ~none, none, none, none, {})
        return self._show(self._all)

    def step(self, actions: Actions) -> Step:
        if self._opening is not None:
            turns, self._opening = self._opening, None
            return self._show(turns)
        action = actions[SOLE] if self._playing is None else self._completed(actions[SOLE], self._playing)
        if self._masked and (mask := self._masked.mask_in(self._all.obs)) is not None:
            is_ignored = self._all.done if self._playing is None else ~self._playing
            self.had_illegal_action |= not (self._masked.actions.allowed(action, mask) | is_ignored).all()
        cut = None if self._cut_at is None else self._lengths + 1 == self._cut_at
        outcome = self._vector.step(action, cut, None if self._playing is None else ~self._playing)
        return self._in_one_step(outcome) if self.is_dense else self._in_two_steps(outcome)

    def let_catch_up(self, policy: str, streams: np.ndarray) -> None:
        """Truncate these streams, as a time limit would. The simulator itself continues their episodes."""
        self._lagging = np.isin(self._copy, streams)

    def spread_episodes(self) -> None:
        self._spreads = self._vector.resets_on_request and self.count > 1

    def call(self, call: Call) -> None:
        self._vector.call(call)

    def unused_mask(self) -> str | None:
        vector, spec = self._vector, self.specs[SOLE]
        if spec.action_mask or not spec.actions.choices:
            return None
        if vector.copies[0].has_mask_in_info if vector.copies else MASK in vector.info:
            return "info"
        has_method = vector.copies[0].has_wrapper_attr if vector.copies else vector.method
        return "method" if has_method("action_masks") else None

    def picture(self) -> Any:
        return self._vector.render_first() if self.is_batched else super().picture()

    def close(self) -> None:
        self._vector.close()

    def _in_one_step(self, outcome: Outcome) -> Step:
        info, first, crashed = outcome.info, self._all.done, outcome.info.get(CRASHED)
        stepped = ~first if crashed is None else ~(first | crashed)
        reward = np.where(stepped, outcome.reward, 0)
        was_cut = self._count(outcome, reward, stepped)
        ended = self._ended(outcome, info, was_cut, crashed)
        numbers = self._numbers(info, stepped, info, outcome.done)
        flags = outcome.terminated, outcome.truncated, outcome.done
        self._all = self._turns(outcome.obs, reward, ~stepped, *flags, numbers)
        if ended is not None:
            self._forget(outcome.done if crashed is None else outcome.done | crashed)
        if crashed is not None and self._playing is not None:
            self._playing = self._playing & ~crashed
        return self._show(self._all, ended, [cause for cause in info.get(CAUSE, ()) if cause])

    def _in_two_steps(self, outcome: Outcome) -> Step:
        none, was_reset, last_info = self._none, outcome.done, outcome.last_info or outcome.info
        was_cut = self._count(outcome, outcome.reward, ~none)
        leaving, self._lagging = outcome.done | self._lagging, none
        numbers = self._numbers(outcome.info, ~leaving, {}, none)
        self._all = self._turns(outcome.obs, np.where(leaving, 0, outcome.reward), leaving, none, none, none, numbers)
        if not (leaving if self._playing is None else leaving & self._playing).any():
            return self._show(self._all)
        ended = self._ended(outcome, last_info, was_cut, None)
        numbers = self._numbers(last_info, leaving, last_info, outcome.done)
        truncated = outcome.truncated | (leaving & ~outcome.done)
        last = self._turns(outcome.obs, outcome.reward, none, outcome.terminated, truncated, leaving, numbers)
        last.episode_return = np.where(outcome.done & ~was_cut, self._returns, np.nan)
        last = last.at(leaving)
        for name, part in (outcome.last_obs or {}).items():
            (last.raw if name == RAW else last.obs[name])[was_reset[leaving]] = part  # type: ignore[index]
        self._plan_cuts(outcome, was_cut)
        self._forget(outcome.done)
        self._opening = self._all
        return self._show(last, ended)

    def _count(self, outcome: Outcome, reward: np.ndarray, stepped: np.ndarray) -> np.ndarray:  # [B] each
        """Add the step to the episodes' totals, and truncate those at their limit. Returns which ones the run cut."""
        self._returns, self._lengths = self._returns + reward, self._lengths + stepped
        if self._playing is None:
            return self._none if outcome.was_cut is None else outcome.was_cut
        was_cut = (self._lengths >= self._most_steps) & ~outcome.done
        outcome.truncated, outcome.done = outcome.truncated | was_cut, outcome.done | was_cut
        return was_cut

    def _ended(
        self, outcome: Outcome, info: Mapping[str, Any], was_cut: np.ndarray, crashed: np.ndarray | None
    ) -> Episodes | None:
        succeeded = successes(info, self.count) if self.specs else None
        self.tells_success |= succeeded is not None
        over = outcome.done if crashed is None else outcome.done | crashed
        if not np.count_nonzero(over):
            return None
        copies = np.flatnonzero(over if self._playing is None else over & self._playing)
        crashes = {} if crashed is None else {copy: info[CAUSE][copy] for copy in copies[crashed[copies]].tolist()}
        succeeded = self._none if succeeded is None else succeeded & outcome.done & ~was_cut
        totals = self._returns[copies, None], self._lengths[copies]
        return Episodes(copies, *totals, succeeded[copies], was_cut[copies], crashes)

    def _forget(self, over: np.ndarray) -> None:  # [B] bool
        self._returns, self._lengths = np.where(over, 0, self._returns), self._lengths * ~over

    def _plan_cuts(self, outcome: Outcome, was_cut: np.ndarray) -> None:
        """If all episodes have ended at the same step, cut the next ones at evenly spread lengths to stagger them."""
        if self._cut_at is not None:
            self._cut_at = np.where(outcome.done, 0, self._cut_at)
        elif self._spreads and self._playing is None and outcome.done.all() and not np.ptp(self._lengths):
            self._cut_at = 1 + self._copy * self._lengths[0] // self.count

    def _numbers(
        self, info: Mapping[str, Any], stepped: np.ndarray, last_info: Mapping[str, Any], done: np.ndarray
    ) -> Numbers:
        return numbers_of(info, self._info_keys, stepped) | numbers_of(last_info, self._final_info_keys, done)

    def _turns(
        self,
        obs: Observation,
        reward: np.ndarray,
        first: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        done: np.ndarray,
        info: Numbers,
    ) -> Turns:
        """Build a batch with one turn for every copy."""
        obs, where = dict(obs), (self._copy, self._copy, self._seat)
        raw = obs.pop(RAW, None)
        return Turns(SOLE, *where, obs, reward, self._returns, first, terminated, truncated, done, info, raw)

    def _show(self, turns: Turns, ended: Episodes | None = None, restarts: Sequence[str] = ()) -> Step:
        """Make a `Step` of these turns. If `reset` was given `episodes`, leave out the copies that have finished."""
        if self._playing is None:
            return Step((turns,), ended, restarts)
        if not (is_shown := self._playing[turns.copy]).all():
            turns = turns.at(is_shown)
        self._shown, self._playing = turns, self._playing.copy()
        self._playing[turns.copy[turns.done]] = False
        if len(turns) < self.count or turns.done.any():
            self._vector.rest(~self._playing)
        if not self._playing.any():  # all episodes are over, so the next `step` must not step the simulator
            self._opening = turns.at(self._copy[:0])
        return Step((turns,) if len(turns) else (), ended, restarts)

    def _completed(self, action: np.ndarray, playing: np.ndarray) -> np.ndarray:  # [N, ...], [B] -> [B, ...]
        """Add random legal actions for the copies that are not playing, since a batched simulator steps them all."""
        if playing.all():
            return action
        spec = self.specs[SOLE]
        whole = spec.actions.random(self._rng, self.count, spec.mask_in(self._all.obs))  # type: ignore[arg-type]
        whole[playing] = action[~self._shown.done]
        return whole
