"""The columns that the user named, read from a table into arrays."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.compat import machine
from rlpipe.interop.logs.cells import FILL_IN, Cells, Numbers, labels, times
from rlpipe.interop.logs.table import Table, plain
from rlpipe.spec.errors import ConfigError

_CLOCK = re.compile(r"(time(stamp|step)?|date(/?time)?|step)([(\[].*)?")  # a plain name, perhaps with its unit
_IF_WORDS = {
    "observation": " If the column holds categories, name it in --categories too.",
    "action": " If the action is a choice, add --discrete.",
}

Warn = Callable[[str], None]


@dataclass(frozen=True)
class Request:
    """The options of `rlpipe import`, whose help explains them."""

    table: Path
    observation: list[str]
    categories: dict[str, int | None]  # with the number of each column's values, where that is given
    action: list[str]
    reward: str
    episode: str | None
    terminated: str | None
    all_terminated: bool
    discrete: bool
    action_low: list[float] | None
    action_high: list[float] | None
    time: list[str]
    time_format: str | None
    keep_order: bool
    decimal: str | None
    encoding: str

    def columns(self) -> dict[str, list[str]]:
        """The names given to each option that takes columns."""
        several = {"observation": self.observation, "action": self.action, "time": self.time}
        single = {"reward": self.reward, "episode": self.episode, "terminated": self.terminated}
        return several | {option: [] if name is None else [name] for option, name in single.items()}


@dataclass(frozen=True)
class Column:
    name: str
    values: np.ndarray  # [N]. A missing action or reward is NaN.
    labels: pa.Array | None = None  # in a column of names, `values` are indices into these

    def text_of(self, value: float) -> str:
        return f"{value:.15g}" if self.labels is None else str(self.labels[int(value)].as_py())


@dataclass(frozen=True)
class Log:
    """N rows, in the table's order."""

    rows: np.ndarray  # [N], their numbers in the table
    observations: list[Column]
    categories: dict[int, int | None]  # as in the request, by the column's place among `observations`
    actions: list[Column]
    reward: Column
    episode: Column | None
    terminated: Column | None
    clocks: list[Column]  # those of --time. Without it, the readable columns that are named like a time.
    layout: str  # how the file was read, in words


def read_log(table: Table, request: Request, warn: Warn) -> Log:
    found = {role: [table.find(name, f"--{role}") for name in names] for role, names in request.columns().items()}
    _check_roles(table, found)
    categories = _find_categories(table, request, found["observation"])
    if not (request.time or request.keep_order):
        found["time"] = [i for i, name in enumerate(table.names) if name == "t" or _CLOCK.fullmatch(plain(name))]
    check_memory(table.expected_rows, sum(map(len, found.values())))
    numbers = Numbers({"point": ".", "comma": ",", None: None}[request.decimal], table.has_decimal_points)

    def read(role: str, index: int, cells: Cells) -> np.ndarray | pa.Array:
        if role == "time":
            return times(cells, numbers, request.time_format)
        if role == "episode":
            return labels(cells, "Name the episode in every row, and delete any row of units or totals.")
        if role == "observation" and index in categories:
            return labels(cells, FILL_IN)
        if role == "action" and request.discrete:
            return labels(cells)
        # The last row of a cut episode needs no action and no reward. Which rows those are is known only later.
        values = numbers.read(cells, role in ("action", "reward"), _IF_WORDS.get(role, ""))
        if role == "terminated":
            cells.refuse(
                ~np.isin(values, (0, 1)), "is neither 0 nor 1", "Mark true ends with 1, and other rows with 0."
            )
        return values.astype({"reward": np.float64, "terminated": np.bool_}.get(role, np.float32))

    pieces: dict[tuple[str, int], list] = {(role, index): [] for role in found for index in found[role]}
    row_pieces = []
    for batch in table.batches(sorted({index for _, index in pieces})):
        numbers.learn_mark([batch[index] for role in ("observation", "action", "reward") for index in found[role]])
        row_pieces.append(batch[found["reward"][0]].rows)
        for role, index in list(pieces):
            try:
                pieces[role, index].append(read(role, index, batch[index]))
            except ConfigError:
                if role != "time" or request.time:
                    raise
                del pieces[role, index]  # the user did not ask for this column, so it may hold anything
                warn(
                    f"{table.names[index]!r} could not be read as times, so the rows are taken to run from oldest to "
                    "newest. To sort them, give --time and --time-format. If their order is right, add --keep-order."
                )
    if not row_pieces:
        raise ConfigError("there are no rows below the header.\nExport the log again.")
    rows = np.concatenate(row_pieces)
    columns: dict[str, list[Column]] = {role: [] for role in found}
    for role, index in list(pieces):
        name, parts = table.names[index], pieces.pop((role, index))
        if isinstance(parts[0], np.ndarray):
            columns[role].append(Column(name, np.concatenate(parts)))
        else:
            columns[role].append(_named(name, parts) if role == "episode" else _chosen(name, parts, rows, numbers))
    layout = table.layout + ", decimal commas" * (numbers.mark == ",")
    layout += f", empty rows skipped: {table.empty_rows:,}" * bool(table.empty_rows)
    episode, terminated = (next(iter(columns[role]), None) for role in ("episode", "terminated"))
    return Log(
        rows,
        columns["observation"],
        {found["observation"].index(index): count for index, count in categories.items()},
        columns["action"],
        columns["reward"][0],
        episode,
        terminated,
        columns["time"],
        layout,
    )


def _check_roles(table: Table, found: dict[str, list[int]]) -> None:
    for first, second in (("observation", "action"), ("action", "reward")):
        both = found[first] + found[second]
        if twice := [index for index in both if both.count(index) > 1]:
            raise ConfigError(
                f"column {table.names[twice[0]]!r} is named twice among --{first} and --{second}.\n"
                "Name it once. The observation is what was known before the action was chosen."
            )


def _find_categories(table: Table, request: Request, observation: list[int]) -> dict[int, int | None]:
    categories = {table.find(name, "--categories"): count for name, count in request.categories.items()}
    if stray := [index for index in categories if index not in observation]:
        raise ConfigError(
            f"--categories names column {table.names[stray[0]]!r}, which is not in --observation.\n"
            "Name it there too. For an action that is a choice, use --discrete."
        )
    return categories


def check_memory(rows: int, columns: int) -> None:
    needed = rows * _bytes_per_row(columns)
    if needed > (there := machine.memory_bytes()):
        raise ConfigError(
            f"its {float(f'{rows:.2g}'):,.0f} or so rows need about {needed / 1e6:,.0f} MB of memory, "
            f"and this machine has {there / 1e6:,.0f} MB.\nImport fewer rows or columns, or use a larger machine."
        )


def _bytes_per_row(columns: int) -> int:
    """At the import's peak: each value in the table's order and in the episodes', and the indices between them."""
    return 80 + 12 * columns


def _named(name: str, parts: Sequence[pa.Array]) -> Column:
    """The labels are sorted, so that the order of the rows does not matter. Short ones come first, as 9 before 10."""
    text = pa.chunked_array(parts)
    unique = text.unique().drop_null()
    keys = pa.table({"length": pc.utf8_length(unique), "text": unique})
    unique = unique.take(pc.sort_indices(keys, [("length", "ascending"), ("text", "ascending")]))
    return Column(name, pc.index_in(text, unique).to_numpy(), unique)


def _chosen(name: str, parts: Sequence[pa.Array], rows: np.ndarray, numbers: Numbers) -> Column:
    """A discrete action or a category, which is written as numbers or as words."""
    column = _named(name, [pc.utf8_lower(part) for part in parts])
    assert column.labels is not None
    is_there = ~np.isnan(column.values)
    codes = column.values[is_there].astype(np.int64)
    cells = Cells(name, column.labels, rows[is_there][np.unique(codes, return_index=True)[1]])
    if np.isnan(numbers.parse(cells)).any() and not cells.match(r"^[+-]?[\d.,]+$").any():
        return column
    values = np.full(len(rows), np.nan)
    values[is_there] = numbers.read(cells)[codes]
    return Column(name, values)
