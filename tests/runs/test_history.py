"""Reading metrics.jsonl without holding it."""

import io
import json
from pathlib import Path

import pytest

from rlpipe.store import history
from rlpipe.store.history import lines_backwards, parse_row, rows_backwards, rows_since

STEPS = "num_env_steps_sampled_lifetime"
PATH = Path("metrics.jsonl")


def write(steps):
    lines = [json.dumps({"timestamp": time, STEPS: step, "none": None}) for time, step in enumerate(steps)]
    lines.insert(2, "a damaged line")
    return PATH.write_text("\n".join([*lines, '{"timestamp": 1e9, "num_']))


@pytest.mark.parametrize("block", [1, 7, 64, 1 << 16])
def test_rows_are_whole_wherever_a_block_ends(block, monkeypatch):
    monkeypatch.setattr(history, "_BLOCK_BYTES", block)
    assert list(rows_backwards(PATH)) == []
    write([1, 2, 5, 9, 3, 3, 4])
    assert [(row["timestamp"], row[STEPS]) for row in rows_backwards(PATH)] == [(6, 4), (5, 3), (4, 3), (1, 2), (0, 1)]
    for text in (b"", b"\n", b"half", b"a\n\nb\rc\n" + b"long" * 50 + b"\nhalf"):
        assert list(lines_backwards(io.BytesIO(text))) == io.BytesIO(text).readlines()[::-1]


def test_a_row_keeps_its_finite_numbers_exactly():
    numbers = {"a": 0.1 + 0.2, "b": 2**62 + 1, "c": 5e-324, "d": 1798202989.1617124}
    for row in (numbers, numbers | {"not Unicode \udcff": 1}):
        line = json.dumps(row | {"nan": float("nan"), "text": "1", "list": [1]}).encode()
        assert parse_row(line) == row
        assert parse_row(line, lambda name: name == "b") == {"b": 2**62 + 1}
    for line in (b"", b"[1]", b"7", b"\0\0\0\0", b"[" * 100_000, b'{"a": 1%s}' % (b"0" * 400)):
        assert parse_row(line) == {}


@pytest.mark.parametrize("known", range(-1, 7))
def test_the_rows_since_a_time_come_with_the_one_before(known):
    assert rows_since(PATH, known, 0, 10) == ({}, [])
    size = write(range(6))
    before, rows = rows_since(PATH, known, size, 10)
    assert (before.get(STEPS, -1), [row[STEPS] for row in rows]) == (min(known, 5), list(range(known + 1, 6)))


def test_the_rows_read_of_a_long_history_are_few_and_none_is_past_the_size(monkeypatch):
    size, parsed, parse = write(range(100_000)), [], history.parse_row
    with PATH.open("a") as file:
        file.write("\n" + json.dumps({"timestamp": 1e6, STEPS: 1e6}) + "\n")
    monkeypatch.setattr(history, "parse_row", lambda line: parsed.append(line) or parse(line))
    _, rows = rows_since(PATH, 9_999, size, 10)
    steps = [row[STEPS] for row in rows]
    assert steps == pytest.approx(list(range(10_000, 100_001, 10_000)), abs=1)
    assert (steps[0], steps[-1]) == (10_000, 99_999)
    assert len(parsed) < 100
