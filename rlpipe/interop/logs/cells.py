"""A column's cells, read as numbers, labels or times. A cell that cannot be read is refused with its row."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlpipe.spec.errors import ConfigError

FILL_IN = "Fill in the value. If it is unknown, delete the row and give the rows after it an episode of their own."

_PADDING = " \t\r\n\"'\u00a0\u202f\u200b\ufeff"
_MISSING = r"^(|-?nan|#?n/?a|<na>|null)$"
_YES, _NO = r"^(true|yes|on)$", r"^(false|no|off)$"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_SPACERS = " '\u2019\u00a0\u202f\u2009"  # between thousands
_EITHER = r"^[+\x{2212}-]?[1-9]\d{0,2}[.,]\d{3}$"  # such as 1.234, which may be a fraction or a thousand times that
_MARKS = {".": "point", ",": "comma"}
_OTHER_MARK = {".": ",", ",": "."}
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Cells:
    name: str
    values: pa.Array  # [N]
    rows: np.ndarray  # [N], their numbers in the table

    @property
    def is_text(self) -> bool:
        return bool(self.values.type == pa.string())

    def where(self, keep: np.ndarray) -> "Cells":
        return Cells(self.name, self.values.filter(keep), self.rows[keep])

    def are(self, text: str) -> np.ndarray:  # [N]
        """A cell of another type than text counts as the empty text if it is null."""
        if self.is_text:
            return _as_numpy(pc.equal(self.values, text))
        return _as_numpy(self.values.is_null(nan_is_null=True)) & (not text)

    def match(self, pattern: str) -> np.ndarray:  # [N]
        return _as_numpy(pc.match_substring_regex(self.values, pattern, ignore_case=True))

    def refuse(self, is_wrong: np.ndarray, fault: str, cure: str) -> None:
        """Raise a ConfigError for the first wrong cell, if there is one."""
        if is_wrong.any():
            index = int(is_wrong.argmax())
            value = self.values[index].as_py()
            said = "the cell is empty" if value in (None, "") else f"{str(value)[:40]!r} {fault}"
            raise ConfigError(f"row {self.rows[index]}, column {self.name!r}: {said}.\n{cure}")


def trimmed(values: pa.Array) -> pa.Array:
    """Any kind of text becomes plain strings, without nulls and without padding."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.null()):
        return pc.utf8_trim(values.cast(pa.string()).fill_null(""), _PADDING)
    return values


def labels(cells: Cells, if_missing: str | None = None) -> pa.Array:  # [N]
    """The cells as text. A missing value becomes null, or is refused with the cure `if_missing`."""
    text = Cells(cells.name, cells.values.cast(pa.string()).fill_null(""), cells.rows)
    is_missing = text.match(_MISSING)
    if if_missing:
        text.refuse(is_missing, "stands for a missing value", if_missing)
    return pc.if_else(is_missing, None, text.values)


class Numbers:
    """Reads the numbers of one table, which all have the same decimal mark. Unless given, its fractions tell."""

    def __init__(self, mark: str | None, prefers_points: bool) -> None:
        self.mark, self._is_given, self._prefers_points = mark, mark is not None, prefers_points

    def learn_mark(self, columns: Sequence[Cells]) -> None:
        if self.mark:
            return
        texts = [(cells, cells.match(_EITHER)) for cells in columns if cells.is_text]
        votes = dict.fromkeys(_MARKS, 0)
        for mark, other in _OTHER_MARK.items():
            fraction = rf"^[+\x{{2212}}-]?[\d{other}{_SPACERS}]*[{mark}]\d+(e[+-]?\d+)?$"
            for cells, is_either in texts:
                is_unclear = is_either & (mark == "," or not self._prefers_points)
                votes[mark] += int((cells.match(fraction) & ~is_unclear).sum())
        if any(votes.values()):
            self.mark = max(votes, key=votes.__getitem__)
            return
        for cells, is_either in texts:
            _refuse_unclear(cells, is_either)

    def read(self, cells: Cells, may_be_missing: bool = False, if_words: str = "") -> np.ndarray:  # [N]
        """Finite numbers, or NaN for a missing value where that is allowed. `if_words` is a further cure for text."""
        numbers = self.parse(cells)
        if not (is_wrong := ~(np.abs(numbers) <= _LARGEST)).any():
            return numbers
        if may_be_missing:
            is_wrong &= ~(cells.match(_MISSING) if cells.is_text else np.isnan(numbers))
        first = cells.where(is_wrong & (is_wrong.cumsum() == 1))
        fault = "is not a number"
        cure = f"Correct the cell, or delete the row if it holds units, totals or a note.{if_words}"
        if not cells.is_text or first.match(_MISSING).any():
            cure = FILL_IN
        elif self.mark and first.match(rf"^[+-]?\d*[{_OTHER_MARK[self.mark]}]\d+$").any():
            if not self._is_given:
                _refuse_unclear(first, first.match(_EITHER))
            fault, cure = f"is not a number with a decimal {_MARKS[self.mark]}", "Use one decimal mark in all cells."
        if is_wrong.any() and not np.isnan(numbers[is_wrong.argmax()]):
            fault, cure = "is too large for a 32-bit number", FILL_IN
        cells.refuse(is_wrong, fault, cure)
        return numbers

    def parse(self, cells: Cells) -> np.ndarray:  # [N]
        """NaN for each cell that is no number."""
        if not cells.is_text:
            if pa.types.is_temporal(cells.values.type):
                return np.full(len(cells.rows), np.nan)
            return _as_numpy(cells.values.cast(pa.float64(), safe=False))
        self.learn_mark([cells])
        mark = self.mark or "."
        other, text = _OTHER_MARK[mark], cells.values
        if mark == "." or not pc.any(pc.match_substring(text, ".")).as_py():
            with contextlib.suppress(pa.ArrowInvalid):  # most batches hold only plain numbers
                return _as_numpy((text if mark == "." else pc.replace_substring(text, ",", ".")).cast(pa.float64()))
        is_grouped = cells.match(rf"^[+\x{{2212}}-]?[1-9]\d{{0,2}}([{other}{_SPACERS}]\d{{3}})+([{mark}]\d*)?$")
        if not self._is_given:
            is_grouped &= ~cells.match(_EITHER)
        if is_grouped.any():
            text = pc.if_else(is_grouped, pc.replace_substring_regex(text, f"[{other}{_SPACERS}]", ""), text)
        for old, new in ((other, "?"), (mark, "."), ("\u2212", "-")):
            text = pc.replace_substring(text, old, new)
        is_number = pc.match_substring_regex(text, _NUMBER, ignore_case=True)
        numbers = _as_numpy(pc.if_else(is_number, text, None).cast(pa.float64()))
        return np.select([cells.match(_YES), cells.match(_NO)], [1.0, 0.0], numbers)


def times(cells: Cells, numbers: Numbers, time_format: str | None) -> np.ndarray:  # [N]
    """Numbers as they are, and dates and times in seconds."""
    if pa.types.is_timestamp(cells.values.type) or pa.types.is_duration(cells.values.type):
        cells.refuse(cells.are(""), "is no time", FILL_IN)
        return (
            _as_numpy(cells.values.cast(pa.int64())) / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.values.type.unit]
        )
    if pa.types.is_temporal(cells.values.type):
        cells = Cells(cells.name, trimmed(cells.values.cast(pa.string())), cells.rows)
    if not cells.is_text:
        return numbers.read(cells)
    if time_format:
        stamps = pc.strptime(cells.values, time_format, "s", error_is_null=True)
        cure = "Write the format with the codes of strptime, as in '%d.%m.%Y %H:%M:%S'."
        cells.refuse(_as_numpy(stamps.is_null()), f"does not have the form {time_format!r}", cure)
        return _as_numpy(stamps.cast(pa.int64())).astype(np.float64)
    if not cells.where(cells.rows == cells.rows[0]).match(r"\d[:/-]\w|\d\.\d+\.\d").any():
        return numbers.read(cells)
    clock, zone = r"\d\d?:\d\d(:\d\d(\.\d+)?)?", r"(Z|[+-]\d\d(:?\d\d)?)"
    cells.refuse(
        ~cells.match(rf"^(\d{{4}}-\d\d-\d\d([T ]{clock}{zone}?)?|{clock})$"),
        "is not a time like 2024-03-31 14:05:00",
        "If it is a time in another form, give that, as in --time-format '%d/%m/%Y %H:%M:%S'.",
    )
    text = pc.replace_substring_regex(cells.values, r"^(\d\d?:)", r"1970-01-01 \1")
    text = pc.replace_substring_regex(text, r"([T ])(\d:)", r"\10\2")
    try:
        stamps = text.cast(pa.timestamp("ns", "UTC" if cells.match(rf":\d\d[.\d]*{zone}$").any() else None))
    except pa.ArrowInvalid as error:
        raise ConfigError(f"column {cells.name!r}: {error}.\nCorrect that time.") from error
    return _as_numpy(stamps.cast(pa.int64())) / 1e9


def _refuse_unclear(cells: Cells, is_either: np.ndarray) -> None:
    cure = "Name the table's decimal mark, with --decimal point or --decimal comma."
    cells.refuse(is_either, "may be a fraction, or a whole number with a mark after its thousands", cure)


def _as_numpy(array: pa.Array) -> np.ndarray:
    return np.asarray(array.to_numpy(zero_copy_only=False))
