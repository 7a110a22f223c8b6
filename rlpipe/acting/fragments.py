"""Cuts the turns of one policy's agents into fragments, which look as if each agent had an environment to itself."""

from typing import Any, Protocol

import numpy as np

from rlpipe.acting.ladder import Ladder
from rlpipe.acting.streams import Streams, Table
from rlpipe.sources.base import Source
from rlpipe.spec.fragment import Arrays, Fragment, under
from rlpipe.spec.lineup import prefix_of
from rlpipe.spec.metrics import Tally
from rlpipe.spec.turns import EVERY_ROW, Cue, Rows, Turns

# How far the other streams may get ahead of one that delays a fragment, before that one's episode is ended.
_LEAD_IN_FRAGMENTS = 4
_LEAD_WITH_MEMORY = 128  # rows; ending a stream's episode resets its recurrent state, so it must be rare
# A column that only the metrics use. A final row holds its episode's return there, or NaN if the episode is incomplete.
_RETURN = ":return"


class Explorer(Protocol):
    """The part of a runner that runs one policy's network."""

    whole_stacks: bool  # true if fragments hold every frame of a stack, and not only the newest
    has_memory: bool

    def load(self, weights: Any) -> int:
        """Load the weights, and return the version that acts from now on."""

    def act(self, cue: Cue) -> np.ndarray: ...

    def postprocess(self, rows: Arrays, cue: Cue | None, tally: Tally) -> dict[str, Any]:
        """Return the fragment's rewards to learn from, priorities, states and notes, and its `epsilons` [B] or None.

        `cue` holds the turns that follow `rows` [T, B] and have not been acted on yet.
        """


class Cutter:
    """For each batch of the policy's turns, call `arrive` and then `act`. A fragment may be taken between the two."""

    def __init__(self, source: Source, policy: str, explorer: Explorer, rank: np.ndarray, length: int) -> None:
        """`rank` [B] is the place of each of the fragments' columns on the exploration ladder."""
        self._source, self._policy, self._explorer, self._length = source, policy, explorer, length
        self._parts, self._is_dense, width = source.specs[policy].parts, source.is_dense, len(rank)
        self._streams, self._ladder = Streams(width, length), Ladder(rank)
        self._table = Table(width, length, reward=np.float32, terminated=bool)
        # If the source is not dense, each of its streams is assigned a column for the duration of one episode.
        self._column_of, self._stream_in, self._copy_in = np.arange(width), np.arange(width), np.arange(width)
        self._episode_step = np.zeros(width, np.int64)
        self._waiting: tuple[Turns, Rows] | None = None
        self._version = self._offset = 0
        self._lead, self._most_behind = _LEAD_IN_FRAGMENTS * length, None
        # A batched simulator cannot pause a copy, and each episode's end puts that copy one row ahead of the others.
        if source.is_batched:
            self._lead = max(self._lead, _LEAD_WITH_MEMORY) if explorer.has_memory else length
            self._most_behind = max(1, self._lead // 4)

    @property
    def has_fragment(self) -> bool:
        return self._streams.count[0] == self._length if self._is_dense else self._streams.has_fragment

    def load(self, weights: Any) -> None:
        self._version = self._explorer.load(weights)

    def arrive(self, turns: Turns) -> None:
        """Complete these agents' previous rows with the rewards that followed them, and keep the turns for `act`."""
        streams, goes_on = self._streams, ~turns.first
        if self._is_dense:
            columns: Rows = EVERY_ROW
            if at := int(streams.count[0]):
                self._table.amend(at - 1, columns, reward=turns.reward, terminated=turns.terminated)
        else:
            columns = self._columns_for(turns)
            if len(old := columns[goes_on]):
                reward, terminated = turns.reward[goes_on], turns.terminated[goes_on]
                self._table.amend(streams.count[old] - 1, old, reward=reward, terminated=terminated)
        streams.is_open[columns] = False
        self._episode_step[columns] = (self._episode_step[columns] + 1) * goes_on
        self._waiting = turns, columns
        if not self._is_dense and (lagging := streams.lagging(self._lead)).any():
            lagging[self._column_of[turns.stream[turns.done]]] = False
            self._source.let_catch_up(self._policy, self._stream_in[lagging])

    def act(self) -> np.ndarray:
        """Choose the actions for the turns that have arrived, and begin a row for each."""
        assert self._waiting is not None
        (turns, columns), cue, self._waiting = self._waiting, self._cue(*self._waiting), None
        action, whole = self._explorer.act(cue), self._explorer.whole_stacks
        row = {f"obs:{p.name}": turns.obs[p.name] if whole else p.newest(turns.obs[p.name]) for p in self._parts}
        row |= {"action": action, "final": turns.done, "episode_step": self._episode_step[columns]}
        self._table.write(cue.at, columns, row | {_RETURN: turns.episode_return})
        self._streams.count[columns] += 1
        self._streams.is_held[columns] = self._streams.is_open[columns] = ~turns.done
        return action

    def abandon(self, copies: Any) -> None:
        """End the episodes in these copies, whose last actions had no result, by marking their open rows as final."""
        streams, is_lost = self._streams, np.isin(self._copy_in, copies)
        if len(rows := np.flatnonzero(is_lost & streams.is_open)):
            self._table.amend(streams.count[rows] - 1, rows, final=True, **{_RETURN: np.nan})
        streams.is_held[is_lost] = streams.is_open[is_lost] = False

    def interrupt(self) -> None:
        """Truncate all running episodes, because the source is about to be reset."""
        if self._waiting and not self._waiting[0].first.all():
            self.act()
        self._waiting = None
        self.abandon(np.arange(self._source.count))

    def take(self, runner: int, tally: Tally) -> Fragment:
        rows = self._table.take(final=True, episode_step=0, reward=0, terminated=False, **{_RETURN: np.nan})
        returns = np.where(rows["final"], rows[_RETURN], np.nan)
        obs, rows = under("obs:", rows), {name: column for name, column in rows.items() if ":" not in name}
        fields = self._explorer.postprocess(rows, self._cue(*self._waiting) if self._waiting else None, tally)
        self._streams.take()
        self._ladder.report(returns, fields.pop("epsilons"), tally, prefix_of(self._policy))
        self._offset += self._length
        return Fragment(
            runner=runner,
            offset=self._offset - self._length,
            version=self._version,
            obs=obs,
            action=rows["action"],
            first=rows["episode_step"] == 0,
            terminated=rows["terminated"],
            final=rows["final"],
            policy=self._policy,
            **fields,
        )

    def _columns_for(self, turns: Turns) -> np.ndarray:  # [N]
        if len(joining := turns.stream[turns.first]):
            new = self._column_of[joining] = self._streams.hold(len(joining), self._most_behind)
            self._stream_in[new], self._copy_in[new] = joining, turns.copy[turns.first]
        return self._column_of[turns.stream]

    def _cue(self, turns: Turns, columns: Rows) -> Cue:
        at = int(self._streams.count[0]) if self._is_dense else self._streams.count[columns]
        return Cue(columns, at, turns.obs, turns.reward, turns.first)
