"""A CSV or Parquet file, read as a header and batches of rows."""

import contextlib
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from rlpipe.interop.logs.cells import Cells, trimmed
from rlpipe.spec.errors import ConfigError, suggest

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_HEADER_WITHIN = 100  # rows
_SAMPLE = 1 << 20  # characters, in which the header is sought and from which the number of rows is estimated
_OTHER_FORMATS = (".xlsx", ".xlsm", ".xls", ".ods", ".json", ".jsonl", ".zip", ".gz")
_ENCODING_CURE = (
    'Save it as "CSV UTF-8", or name its encoding: --encoding cp1252 for a plain CSV from Windows, and '
    '--encoding utf-16 for "Unicode text".'
)

_Batch = tuple[np.ndarray, list[pa.Array]]  # the rows' numbers [N], and their cells in some columns


class Table:
    """Rows are numbered from 1, as a spreadsheet shows them."""

    names: list[str]
    layout: str  # in words
    expected_rows: int
    has_decimal_points = True  # whether 1.234 is a fraction, where no other number tells
    empty_rows = 0

    def find(self, name: str, option: str) -> int:
        """The column with this name. Letter case, spaces and underscores count only if they tell columns apart."""
        alike = [index for index, other in enumerate(self.names) if plain(other) == plain(name)]
        found = [index for index in alike if self.names[index] == name] or alike
        if len(found) > 1:
            which = " and ".join(f"{index + 1} ({self.names[index]!r})" for index in found)
            raise ConfigError(f"{option} {name!r} could mean columns {which}.\nRename all but one of them.")
        if not found:
            cure = "Put spaces between names, and quotes around a name that has a space."
            if longer := [other for other in self.names if plain(other).startswith(plain(name))]:  # as with a unit
                cure = f"Did you mean {longer[0]!r}? A name that has a space needs quotes."
            if len(self.names) == 1:
                cure = "Separate the table's cells by commas, semicolons, tabs or bars."
            listed = ", ".join(repr(other) for other in self.names if other)
            raise ConfigError(
                f"there is no column {name!r} for {option}. The columns are {listed}.\n"
                + suggest(name, map(repr, self.names), cure)
            )
        return found[0]

    def batches(self, columns: Sequence[int]) -> Iterator[dict[int, Cells]]:
        """The cells of these columns. Empty rows are left out, and so is the header where it is repeated."""
        names = [self.names[column] for column in columns]
        for rows, arrays in self._read(columns):
            cells = [Cells(name, trimmed(array), rows) for name, array in zip(names, arrays, strict=True)]
            is_empty = np.logical_and.reduce([each.are("") for each in cells])
            keep = ~is_empty & ~np.logical_and.reduce([each.are(each.name) for each in cells])
            self.empty_rows += int(is_empty.sum())
            if keep.any():
                yield dict(zip(columns, cells if keep.all() else [each.where(keep) for each in cells], strict=True))

    def _read(self, columns: Sequence[int]) -> Iterator[_Batch]:
        raise NotImplementedError


def plain(name: str) -> str:
    return re.sub(r"[\s_\ufeff\u200b]", "", unicodedata.normalize("NFKC", name)).casefold()


@contextlib.contextmanager
def open_table(path: Path, names: Sequence[str], encoding: str) -> Iterator[Table]:
    """`names` are columns that the header should have. Any fault of the table becomes a ConfigError that names it."""
    try:
        if not path.is_file():
            raise ConfigError(f"{'this is no' if path.exists() else 'there is no such'} file.\nName one table.")
        if path.suffix.lower() in _OTHER_FORMATS:
            raise ConfigError(f"{path.suffix} files are not read.\nSave or unpack the table as CSV or Parquet.")
        yield _Parquet(path) if path.suffix.lower() in (".parquet", ".parq", ".pq") else _Csv(path, names, encoding)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    except UnicodeError as error:
        raise ConfigError(f"{path} is not {encoding} text.\n{_ENCODING_CURE}") from error
    except (OSError, csv.Error, pa.ArrowException) as error:
        cure = _ENCODING_CURE if "UTF8" in str(error) else "Check that it is a whole table, and that you may read it."
        raise ConfigError(f"{path} cannot be read: {str(error).rstrip('.')}.\n{cure}") from error


class _Parquet(Table):
    layout = "Parquet"

    def __init__(self, path: Path) -> None:
        self._file = pyarrow.parquet.ParquetFile(path, pre_buffer=False)
        self.names, self.expected_rows = self._file.schema_arrow.names, self._file.metadata.num_rows

    def _read(self, columns: Sequence[int]) -> Iterator[_Batch]:
        names, first = [self.names[column] for column in columns], 1
        for name in names:
            if pa.types.is_nested(kind := self._file.schema_arrow.field(name).type):
                raise ConfigError(f"each cell of column {name!r} is a {kind}.\nGive each number a column of its own.")
        for batch in self._file.iter_batches(columns=names):
            yield first + np.arange(len(batch)), [batch[name] for name in names]
            first += len(batch)


class _Csv(Table):
    def __init__(self, path: Path, names: Sequence[str], encoding: str) -> None:
        self._path, self._encoding = path, encoding
        with path.open(encoding=encoding) as file:
            sample = file.read(_SAMPLE).removeprefix("\ufeff")
        if not sample.strip():
            raise ConfigError("the file is empty.\nExport the log again.")
        wanted = set(map(plain, names))

        def likeness(place: tuple[str, int]) -> tuple[int, int]:
            """The header has most of the wanted names. Among equals it is the first row with the most words."""
            cells = top[place[0]][place[1]][0]
            return len(wanted & set(map(plain, cells))), sum(any(map(str.isalpha, cell)) for cell in cells)

        top = {separator: _top_rows(sample, separator) for separator in _SEPARATORS}
        self._separator, index = max(((key, row) for key in top for row in range(len(top[key]))), key=likeness)
        (header, self._header_lines), *below = top[self._separator][index:]
        self._first_row = index + 2
        # Some programs end each row with a separator, but not the header, or the other way round.
        first = next((cells for cells, _ in below if any(cells)), header)
        width = len(header) if any(header[len(first) :] + first[len(header) :]) else len(first)
        self.names = (header + [""] * width)[:width]
        self.layout = f"separated by {_SEPARATORS[self._separator]}, header in row {index + 1}"
        self.has_decimal_points = self._separator == ","
        self.expected_rows = path.stat().st_size * (sample.count("\n") + 1) // len(sample.encode(encoding))

    def _read(self, columns: Sequence[int]) -> Iterator[_Batch]:
        skipped: list[int] = []  # for each blank row that pyarrow left out, the number of rows that it kept before
        uneven: list[pyarrow.csv.InvalidRow] = []

        def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.replace(self._separator, "").strip().strip("\x1a"):  # DOS programs end a file with this byte
                uneven.append(row)
                return "error"
            skipped.append(row.number - self._header_lines - 1 - len(skipped))
            return "skip"

        keys, count = [str(index) for index in range(len(self.names))], 0
        try:
            for batch in pyarrow.csv.open_csv(
                self._path,
                pyarrow.csv.ReadOptions(  # with threads, pyarrow would not know the numbers of the rows
                    use_threads=False, skip_rows=self._header_lines, column_names=keys, encoding=self._encoding
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_uneven_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            ):
                kept = count + np.arange(len(batch))
                rows = self._first_row + kept + np.searchsorted(skipped, kept, side="right")
                self._check_quotes(batch, rows)
                yield rows, [batch[column] for column in columns]
                count += len(batch)
        except pa.ArrowInvalid as error:
            if uneven:
                raise self._uneven(uneven[0]) from error
            if "straddl" in str(error):
                raise ConfigError("a row is longer than 1 MB.\nLook for a quote that is never closed.") from error
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):  # else only the header is there
                raise
        self.empty_rows += len(skipped)

    def _uneven(self, row: pyarrow.csv.InvalidRow) -> ConfigError:
        cure = "Complete the row, or delete it if it is no step of the log."
        if row.actual_columns > row.expected_columns:
            cure = f"Put quotes around a cell that has a {self._separator!r} in it, or name every column in the header."
        number = row.number - self._header_lines - 1 + self._first_row
        cells = f"{row.actual_columns} cell{'s' * (row.actual_columns > 1)}, and the header has {row.expected_columns}"
        return ConfigError(f"row {number} has {cells}: {row.text[:80]!r}.\n{cure}")

    def _check_quotes(self, batch: pa.RecordBatch, rows: np.ndarray) -> None:
        """A quote that is left open takes the following rows into its cell, even in a column that nobody reads."""
        whole_row = rf"\n([^\n]*[{self._separator}]){{{min(len(self.names) - 1, 100)}}}"
        for name, array in zip(self.names, batch.columns, strict=True):
            if pc.any(pc.match_substring(array, "\n")).as_py():
                cells = Cells(name, array, rows)
                cells.refuse(cells.match(whole_row), "has other rows inside its quotes", "Close or delete the quote.")


def _top_rows(sample: str, separator: str) -> list[tuple[list[str], int]]:
    """The cells of each of the first rows, and the line on which it ends."""
    lines = itertools.islice(io.StringIO(sample), _HEADER_WITHIN)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [([" ".join(cell.split()) for cell in cells], reader.line_num) for cells in reader]
