"""Players for `evaluation.opponent`. In both games, plane 0 of the board holds the mover's own pieces."""

import functools
from typing import Any

import numpy as np

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_ROWS, _COLUMNS = 6, 7


def perfect_tictactoe(observation: dict[str, Any], rng: np.random.Generator) -> int:
    """Picks at random among its best moves."""
    own, other = (frozenset(np.flatnonzero(observation["observation"][..., plane]).tolist()) for plane in range(2))
    assert set(np.flatnonzero(observation["action_mask"])) == set(range(9)) - own - other
    return _any_best(_move_values(own, other), rng)


@functools.cache
def _move_values(own: frozenset[int], other: frozenset[int]) -> dict[int, int]:
    def value(taken: frozenset[int]) -> int:
        if any(taken.issuperset(line) for line in _LINES):
            return 1
        return -max(_move_values(other, taken).values(), default=0)

    return {cell: value(own | {cell}) for cell in range(9) if cell not in own | other}


def two_moves_ahead(observation: dict[str, Any], rng: np.random.Generator) -> int:
    """Connect Four: wins if it can, and otherwise picks at random among the moves that leave no win in reply."""
    board = observation["observation"][..., 0].astype(int) - observation["observation"][..., 1]
    values = {}
    for column in np.flatnonzero(board[0] == 0).tolist():
        after, wins = _drop(board, column, 1)
        loses = any(_drop(after, reply, -1)[1] for reply in np.flatnonzero(after[0] == 0).tolist())
        values[column] = 1 if wins else -loses
    return _any_best(values, rng)


def _drop(board: np.ndarray, column: int, piece: int) -> tuple[np.ndarray, bool]:
    """The board after the move, and whether it has made four in a line."""
    board, row = board.copy(), int(np.flatnonzero(board[:, column] == 0)[-1])
    board[row, column] = piece

    def run(down: int, right: int) -> int:
        y, x, count = row + down, column + right, 0
        while 0 <= y < _ROWS and 0 <= x < _COLUMNS and board[y, x] == piece:
            y, x, count = y + down, x + right, count + 1
        return count

    return board, any(run(y, x) + run(-y, -x) >= 3 for y, x in ((0, 1), (1, 0), (1, 1), (1, -1)))


def _any_best(values: dict[int, int], rng: np.random.Generator) -> int:
    return int(rng.choice([move for move, value in values.items() if value == max(values.values())]))
