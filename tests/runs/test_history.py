"""Reading metrics.jsonl without holding it."""

import json
from pathlib import Path

import pytest

from rlpipe.runs import history
from rlpipe.runs.history import read_rows, rows_since

STEPS = "num_env_steps_sampled_lifetime"
PATH = Path("metrics.jsonl")


def write(steps):
    lines = [json.dumps({"timestamp": time, STEPS: step, "none": None}) for time, step in enumerate(steps)]
    lines.insert(2, "a damaged line")
    return PATH.write_text("\n".join([*lines, '{"timestamp": 1e9, "num_']))


@pytest.mark.parametrize("block", [1, 7, 64, 1 << 16])
def test_rows_are_whole_wherever_a_block_ends(block, monkeypatch):
    monkeypatch.setattr(history, "_BLOCK_BYTES", block)
    assert read_rows(PATH) == []
    write([1, 2, 5, 9, 3, 3, 4])
    assert [(row["timestamp"], row[STEPS]) for row in read_rows(PATH)] == [(0, 1), (1, 2), (4, 3), (5, 3), (6, 4)]


@pytest.mark.parametrize("known", range(-1, 7))
def test_the_rows_since_a_time_come_with_the_one_before(known):
    assert rows_since(PATH, known, 0, 10) == ({}, [])
    size = write(range(6))
    before, rows = rows_since(PATH, known, size, 10)
    assert (before.get(STEPS, -1), [row[STEPS] for row in rows]) == (min(known, 5), list(range(known + 1, 6)))


def test_the_rows_read_of_a_long_history_are_few_and_none_is_past_the_size(monkeypatch):
    size, parsed, parse = write(range(100_000)), [], history._parse
    with PATH.open("a") as file:
        file.write("\n" + json.dumps({"timestamp": 1e6, STEPS: 1e6}) + "\n")
    monkeypatch.setattr(history, "_parse", lambda line: parsed.append(line) or parse(line))
    _, rows = rows_since(PATH, 9_999, size, 10)
    assert [row[STEPS] for row in rows] == [*range(10_000, 100_000, 10_000), 99_999]
    assert len(parsed) < 100
