"""`rlpipe import`: from a table to a dataset that Minari opens and a run learns from."""

import csv
import datetime
import decimal
import errno
import subprocess
import sys
from pathlib import Path

import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from builders import DPG, gym_env, make_job
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rlpipe
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.compat import machine
from rlpipe.interop import hdf5
from rlpipe.interop.minari_files import fill_storage, new_storage
from rlpipe.learning.feeds import make_feed
from rlpipe.sources.dataset import demonstrations
from rlpipe.spec.group import Group

CLEAN = """\
Time,Batch,Level,Set point,Valve,Score,Tripped
0,B9,1.5,1200,2,10,0
1,B9,2.5,1200,6,20,0
2,B9,3.5,1200,5,40,1
0,B10,-0.5,1234.5,3,1,0
1,B10,-1.5,1234.5,4,2,0
2,B10,-2.5,1234.5,9,4,0
"""
HEADER, *ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
COLUMNS = ["--observation", "Level", "Set point", "--action", "Valve", "--reward", "Score"]
BY_BATCH = ["--episode", "Batch"]
USUAL = [*BY_BATCH, "--terminated", "Tripped"]
RIGHT = [
    {
        "observations": [[1.5, 1200], [2.5, 1200], [3.5, 1200], [3.5, 1200]],
        "actions": [[2], [6], [5]],
        "rewards": [10, 20, 40],
        "terminations": [False, False, True],
        "truncations": [False, False, False],
    },
    {
        "observations": [[-0.5, 1234.5], [-1.5, 1234.5], [-2.5, 1234.5]],
        "actions": [[3], [4]],
        "rewards": [1, 2],
        "terminations": [False, False],
        "truncations": [False, True],
    },
]


def lines(*rows):
    return "\n".join(rows) + "\n"


def with_column(name, cells, table=CLEAN):
    header, *rows = (line.split(",") for line in table.splitlines())
    for row, cell in zip(rows, cells, strict=True):
        row[header.index(name)] = str(cell)
    return lines(*map(",".join, [header, *rows]))


def backwards(table):
    header, *rows = table.splitlines()
    return lines(header, *rows[::-1])


@pytest.fixture
def run(command):
    """Imports a table into `plant`. Returns the exit status, the output and the errors."""

    def run(table, *options, columns=COLUMNS):
        path = Path("log.parquet" if isinstance(table, pa.Table) else "log.csv")
        if isinstance(table, pa.Table):
            pyarrow.parquet.write_table(table, path)
        else:
            path.write_bytes(table if isinstance(table, bytes) else table.encode())
        return command("import", str(path), "--out", "plant", *columns, *options)

    return run


def dataset():
    return minari.MinariDataset("plant/data")


def episodes():
    return [{key: getattr(episode, key).tolist() for key in RIGHT[0]} for episode in dataset()]


def test_it_says_what_it_understood_and_minari_loads_it(run, monkeypatch):
    assert run(CLEAN, *USUAL) == (
        0,
        """\
Table        6 rows; separated by commas, header in row 1
Order        as in the table, which agrees with Time
Episodes     2, by Batch: 1 with a true end, and 1 cut
Steps        5 in all, 2 to 3 in an episode; a cut episode's last row is only its last observation
Observation  Box of shape [2]
  Level      -2.5 to 3.5, mean 0.928571
  Set point  1200 to 1234.5, mean 1214.79
Action       Box of shape [1]; its bounds are those seen, unless --action-low and --action-high give them
  Valve      2 to 6, mean 4; bounds 2 and 6
Reward       of a step
  Score      1 to 40, mean 14.6
Return       mean 36.5, lowest 3 (Batch B10), highest 70 (Batch B9)
wrote plant
""",
        "",
    )
    assert episodes() == RIGHT
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    loaded = minari.load_dataset("plant")
    assert (loaded.total_episodes, loaded.total_steps, loaded.spec.dataset_name) == (2, 5, "plant")
    assert (loaded.observation_space, loaded.action_space) == (
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(2, 6, (1,)),
    )


def job_with_valve(low, high):
    shapes = {"observation_space": spaces.Box(-9, 2000, (2,)), "action_space": spaces.Box(low, high, (1,))}
    env, replay = gym_env("builders:AnySpaces-v0", **shapes), {"demonstrations": "plant"}
    return make_job(env=env, algorithm=DPG | {"n_step": 1, "gamma": 0.5}, replay=replay)


def test_a_learner_gets_the_right_transitions_from_shuffled_rows(run):
    """A cut bootstraps, a true end does not, no transition joins two episodes, and a bound is exactly -1 or 1."""
    assert run(lines(HEADER, *(ROWS[i] for i in (5, 1, 3, 2, 4, 0))), *USUAL, "--time", "Time")[0] == 0
    job = job_with_valve(2, 6)
    batch = make_feed(algorithm_of(job), job.config, Group(), 0).demonstrations.sample(100).batch
    parts = batch.obs["obs"][:, 0], batch.action, batch.reward, batch.discount, batch.next_obs["obs"][:, 0]
    assert set(map(tuple, torch.column_stack(parts).tolist())) == {
        *[(1.5, -1, 10, 0.5, 2.5), (2.5, 1, 20, 0.5, 3.5), (3.5, 0.5, 40, 0, 3.5)],
        *[(-0.5, -0.5, 1, 0.5, -1.5), (-1.5, 0, 2, 0.5, -2.5)],
    }


def test_a_run_with_other_bounds_names_the_options_that_give_them(run):
    job = job_with_valve(0, 8)
    run(CLEAN, *USUAL)
    with pytest.raises(rlpipe.ConfigError, match="(?s)has other actions.*--action-low"):
        list(demonstrations(job.config, job.spec))
    Path("plant").rename("first")
    run(CLEAN, *USUAL, "--action-low", "0", "--action-high", "8")
    assert next(demonstrations(job.config, job.spec)).action.tolist() == [[-0.5], [0.5], [0.25]]


@pytest.mark.parametrize(
    ("options", "rewards", "ends"),
    [
        (BY_BATCH, [[10, 20], [1, 2]], [False, False]),
        ([*BY_BATCH, "--all-terminated"], [[10, 20, 40], [1, 2, 4]], [True, True]),
        (["--terminated", "Tripped"], [[10, 20, 40], [1, 2]], [True, False]),
        (["--keep-order"], [[10, 20, 40, 1, 2]], [False]),
    ],
)
def test_where_episodes_end(run, options, rewards, ends):
    assert run(CLEAN, *options)[0] == 0
    assert [each["rewards"] for each in episodes()] == rewards
    assert [(any(each["terminations"]), each["truncations"][-1]) for each in episodes()] == [(e, not e) for e in ends]


def parquet(**types):
    columns = zip(*csv.reader(ROWS), strict=True)
    table = dict(zip(HEADER.split(","), map(pa.array, columns), strict=True))
    return pa.table(table | {name: table[name].cast(kind) for name, kind in types.items()})


ISO = [f"2024-03-31T{time}" for time in ("01:59:00+01:00", "03:00:00+02:00", "01:01:00Z")] * 2
DAY_FIRST = ["31/01/2024", "01/02/2024", "02/02/2024"] * 2
AS_SAVED = {
    "semicolons and decimal commas": [GERMAN],
    "tabs": [CLEAN.replace(",", "\t")],
    "bars": [CLEAN.replace(",", " | ")],
    "quoted decimal commas": [lines(*('"' + line.replace(";", '","') + '"' for line in GERMAN.splitlines()))],
    "byte order mark and CRLF": ["\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a"],
    "CR": [CLEAN.replace("\n", "\r")],
    "utf-16": [CLEAN.encode("utf-16"), "--encoding", "utf-16"],
    "cp1252": [CLEAN.replace("B9", "É9").encode("cp1252"), "--encoding", "cp1252"],
    "header": [lines('TIME, batch ,LEVEL,"Set\nPoint",valve,\u00a0Score,tripped', *ROWS)],
    "title": ["sep=;\nLevel, Valve and Score\n\nBatch;all;;;;;\n" + GERMAN],
    "empty rows": [lines(HEADER, "", *ROWS[:2], ",,,,,,", "  ", ",,", *ROWS[2:], "", "")],
    "repeated header": [lines(HEADER, *ROWS[:3], HEADER, *ROWS[3:])],
    "separator after each row": [lines(HEADER, *(row + "," for row in ROWS))],
    "separator after the header": [lines(HEADER + ",", *ROWS)],
    "notes": [lines(HEADER + ",Note", *(row + ',"a, b\nc"' for row in ROWS))],
    "interleaved": [lines(HEADER, *(ROWS[i] for i in (3, 0, 1, 4, 5, 2)))],
    "numbers": [CLEAN.replace("1234.5", '"1,234.5"').replace("1200", "1 200").replace("-", "\u2212")],
    "thousands": [GERMAN.replace("1200", "1.200").replace("1234", "1.234"), "--decimal", "comma"],
    "words for ends": [with_column("Tripped", ["FALSE", "no", "True", "0.0", "off", "false"])],
    "nothing done in a cut's last row": [CLEAN.replace("9,4,0", ",NaN,0")],
    "zones": [backwards(with_column("Time", ISO)), "--time", "Time"],
    "time of day": [backwards(with_column("Time", ["9:59", "10:00", "10:01:00"] * 2)), "--time", "Time"],
    "day first": [backwards(with_column("Time", DAY_FIRST)), "--time", "Time", "--time-format", "%d/%m/%Y"],
    "unread times": [with_column("Time", DAY_FIRST), "--keep-order"],
    "parquet of text": [parquet(Batch=pa.large_string())],
    "parquet": [parquet(Level=pa.float32(), Valve=pa.int8(), Score=pa.decimal128(5, 2), Tripped=pa.bool_())],
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_table_as_people_save_it_gives_the_same_dataset(run, name):
    status, _, errors = run(*AS_SAVED[name], *USUAL)
    assert (status, errors) == (0, "")
    assert episodes() == RIGHT


@pytest.mark.parametrize(
    "kind",
    [
        lambda t: datetime.datetime(2024, 1, 1, t),
        lambda t: datetime.date(2024, 1, 1 + t),
        datetime.time,
        decimal.Decimal,
    ],
)
def test_parquets_own_times_and_categories(run, kind):
    table = parquet().set_column(0, "Time", pa.array(map(kind, [0, 1, 2] * 2))).take([5, 4, 3, 2, 1, 0])
    assert run(table.set_column(1, "Batch", table["Batch"].dictionary_encode()), *USUAL, "--time", "Time")[0] == 0
    assert episodes() == RIGHT


@pytest.mark.parametrize(
    ("cells", "options", "space", "taken", "said"),
    [
        ([1, 2, 4, 1, "2.0", ""], [], spaces.Discrete(4, start=1), [1, 2, 4, 1, 2], "3 (steps: 0)"),
        ([1, 1, 2, 1, 2, 1], ["--action-low=0"], spaces.Discrete(3), [1, 1, 2, 1, 2], "0 (steps: 0)"),
        ([0, 100, 50, 0, 50, 7], [], spaces.Discrete(3), [0, 2, 1, 0, 1], "2 = 100 (steps: 1)"),
        (["open", "Shut", "off", "OPEN", "shut", ""], [], spaces.Discrete(3), [1, 2, 0, 1, 2], "1 = open (steps: 2)"),
        (
            [0, 1, 2, 0, 1, 0],
            ["--action", "Tripped"],
            spaces.MultiDiscrete([3, 2]),
            [[0, 0], [1, 0], [2, 1], [0, 0], [1, 0]],
            "3 x 2 choices",
        ),
    ],
)
def test_discrete_actions(run, cells, options, space, taken, said):
    assert said in run(with_column("Valve", cells), *USUAL, "--discrete", *options)[1]
    assert dataset().action_space == space
    assert [action for each in episodes() for action in each["actions"]] == taken


STATES, MODES = [3, 0, "7.0", 1, 1, 5], ["heat", "Idle", "HEAT", "cool", "idle", "cool"]


@pytest.mark.parametrize(
    ("cells", "options", "space", "seen", "said"),
    [
        (STATES, ["Level"], spaces.Discrete(8), [3, 0, 7, 7, 1, 1, 5], "the numbers 0 to 7, of which 5 occur"),
        (STATES, ["level=16"], spaces.Discrete(16), [3, 0, 7, 7, 1, 1, 5], "Discrete, with 16 values"),
        (MODES, ["Level"], spaces.Discrete(3), [1, 2, 1, 1, 0, 2, 0], "0 = cool (rows: 2), 1 = heat (rows: 3)"),
        ([-1, 0.5, 2] * 2, ["Level"], spaces.Discrete(3), [0, 1, 2, 2, 0, 1, 2], "0 = -1 (rows: 2), 1 = 0.5"),
        (
            MODES,
            ["Level", "Tripped", "--observation", "Tripped"],
            spaces.MultiDiscrete([3, 2]),
            [[1, 0], [2, 0], [1, 1], [1, 1], [0, 0], [2, 0], [0, 0]],
            "MultiDiscrete, with 3 x 2 values",
        ),
        (
            MODES,
            ["Level", "--observation", "Time"],
            spaces.Box(-np.inf, np.inf, (4,)),
            [[0, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 2], [0, 1, 0, 2], [1, 0, 0, 0], [0, 0, 1, 1], [1, 0, 0, 2]],
            "each category has an entry that is 1 or 0",
        ),
    ],
)
def test_discrete_observations(run, cells, options, space, seen, said):
    columns = ["--observation", "Level", "--action", "Valve", "--reward", "Score"]
    assert said in run(with_column("Level", cells), *USUAL, "--categories", *options, columns=columns)[1]
    assert dataset().observation_space == space
    assert [observation for each in episodes() for observation in each["observations"]] == seen


WHOLE = with_column("Set point", [7] * 6, with_column("Level", [1, "2.500", 3, 4, 5, 6]))
BAD = [
    ("no column 'Valve' for --action. The columns are 'Time', 'Batch', 'Level',", CLEAN.replace("Valve", "Pump")),
    ("Did you mean 'Level in metres'?", CLEAN.replace("Level", "Level in metres")),
    ("could mean columns 1 ('Level') and 3 ('Level')", CLEAN.replace("Time", "Level")),
    ("named twice among --observation and --action", CLEAN, "--observation", "valve"),
    ("Separate the table's cells by", CLEAN.replace(",", " ")),
    ("row 3, column 'Level': the cell is empty", CLEAN.replace(",2.5", ",")),
    ("row 3, column 'Valve': the cell is empty", CLEAN.replace(",6,", ",,")),
    ("row 4, column 'Score': the cell is empty", CLEAN.replace("40", "")),
    ("row 5, column 'Batch': the cell is empty", CLEAN.replace("0,B10", "0,")),
    ("row 3, column 'Level': 'NaN' is not a number", CLEAN.replace(",2.5", ",NaN")),
    ("row 3, column 'Score': '1e39' is too large", CLEAN.replace(",20,", ",1e39,")),
    ("row 7, column 'Valve': 'Bad' is not a number", lines("Title", "", HEADER, "", " ", ROWS[0], "1,B9,1,1,Bad,1,0")),
    ("row 2, column 'Level': the cell is empty", parquet().set_column(2, "Level", pa.array([1, None, 3, 4, 5, 6]))),
    ("Give each number a column of its own", parquet().set_column(2, "Level", pa.array([[1, 2]] * 6))),
    ("row 4, column 'Valve': 'l' is not a number", CLEAN.replace(",5,", ",l,"), "--discrete"),
    ("row 4, column 'Tripped': '2' is neither 0 nor 1", CLEAN.replace("40,1", "40,2")),
    ("row 3, column 'Level': '2.500' may be a fraction", WHOLE.replace(",", ";")),
    ("row 3, column 'Level': '2,500' may be a fraction", WHOLE.replace("2.500", '"2,500"')),
    ("row 2, column 'Set point': '1.200' may be a fraction", GERMAN.replace("1200", "1.200")),
    ("row 3, column 'Level': '2.5' is not a number with a decimal comma", GERMAN.replace(";2,5", ";2.5")),
    ("row 3 has 8 cells, and the header has 7", CLEAN.replace(",2.5", ",2,5")),
    ("row 8 has 2 cells", CLEAN + "Total,77\n"),
    ("has other rows inside its quotes", lines(HEADER + ",Note", *(row + ',"' for row in ROWS))),
    ("rows 2 and 3 of Batch B10 are out of order", lines(HEADER, ROWS[4], ROWS[3])),
    ("rows 7 and 8 of Batch B10 have the same 'Time'", CLEAN + ROWS[5], "--time", "Time"),
    ("--time-format", with_column("Time", DAY_FIRST), "--time", "Time"),
    ("row 3, column 'Tripped': Batch B9 ends here, but goes on in row 4", CLEAN.replace("20,0", "20,1")),
    ("row 3, column 'Valve': 6.0 is above --action-high 5", CLEAN, "--action-high", "5"),
    ("one for each column of --action", CLEAN, "--action-low", "0", "1"),
    ("would have 1,001 choices", CLEAN, "--discrete", "--action-high", "1002"),
    ("name it in --categories too", with_column("Level", MODES)),
    ("'Valve', which is not in --observation", CLEAN, "--categories", "Valve"),
    (
        "row 4, column 'Level': '7' is not a whole number from 0 to 6",
        with_column("Level", STATES),
        "--categories=Level=7",
    ),
    ("row 3, column 'Level': the cell is empty", with_column("Level", ["a", ""] * 3), "--categories", "Level"),
    ("would have 1,001 categories", with_column("Level", STATES), "--categories", "Level=1001"),
    ("every episode has only one row", lines(HEADER, ROWS[0], ROWS[3])),
    ("no rows below the header", HEADER),
    ("no rows below the header", HEADER + "\n"),
    ("the file is empty", ""),
    ("--encoding cp1252", CLEAN.replace("B9", "É9").encode("cp1252")),
    ("--encoding utf-16", CLEAN.encode("utf-16")),
    ("--encoding ansi is unknown", CLEAN, "--encoding", "ansi"),
    ("is not empty", CLEAN, "--out", "."),
]


@pytest.mark.parametrize("case", BAD, ids=lambda case: case[0])
def test_bad_input_exits_2_with_its_cause_and_leaves_nothing(run, case):
    status, output, errors = run(*case[1:], *USUAL)
    assert (status, output, len(errors.splitlines())) == (2, "", 2)
    assert case[0] in errors
    assert [path.stem for path in Path.cwd().iterdir()] == ["log"]


def test_a_row_is_numbered_rightly_after_several_batches_with_blank_rows(run):
    rows = [" " if row % 1000 == 0 else f"{row},B,1,2,3,4,0,{'x' * 200}" for row in range(2, 12_345)]
    assert "row 12345, column 'Score'" in run(lines(HEADER + ",Note", *rows, "12345,B,1,2,3,?,0,", " "), *USUAL)[2]


@pytest.mark.parametrize(
    ("table", "options", "said"),
    [
        (with_column("Score", [0, 0, 1] * 2), BY_BATCH, "paid only in the episodes' last rows"),
        (with_column("Time", [0, 1, 2, 0, 1, 9]), USUAL, "between rows 6 and 7 of Batch B10, and is 8.0 times"),
        (with_column("Time", DAY_FIRST), USUAL, "'Time' could not be read as times"),
        (CLEAN + "0,Total,1,1,99,77,0", USUAL, "left out: 1. The first is Batch Total"),
        (with_column("Valve", [1] * 6), USUAL, "'Valve' never changes"),
        (CLEAN.replace("B10", "b9"), USUAL, "differ only in letter case"),
        (lines(HEADER, *(row.replace("B9", name) for name in "ABC" for row in ROWS[:3])), USUAL, "If a time limit"),
    ],
    ids=["final reward", "gap", "unread times", "one row", "one action", "case", "time limit"],
)
def test_a_likely_mistake_gets_one_warning(run, table, options, said):
    status, _, errors = run(table, *options)
    assert (status, errors.count("warning:")) == (0, 1) and said in errors


def test_a_table_that_does_not_fit_the_memory_is_refused_before_its_cells_are_read(run, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 10**7)
    status, _, errors = run(lines(HEADER, *["x,x,x,x,x,x,x"] * 200_000), *USUAL)
    assert status == 2 and "200,000 or so rows need about 33 MB of memory, and this machine has 10 MB" in errors


def test_a_full_disk_leaves_nothing(run, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hdf5, "_finish", fail)
    status, _, errors = run(CLEAN, *USUAL)
    assert status == 2 and "No space left" in errors
    assert [path.name for path in Path.cwd().iterdir()] == ["log.csv"]


def test_it_loads_neither_torch_nor_ray():
    Path("log.csv").write_text(CLEAN)
    code = "import sys; from rlpipe.cli.main import main; main(); assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, "import", "log.csv", "--out", "plant", *COLUMNS, *USUAL], check=True)
    assert episodes() == RIGHT


@pytest.mark.parametrize("count", [1, 32, 33, 150])
def test_the_hdf5_library_finds_every_episode_and_can_add_one(count, monkeypatch):
    monkeypatch.setattr(hdf5, "_GROUPS_AT_ONCE", 64)
    lengths = 1 + np.arange(count) % 3
    steps = np.arange(lengths.sum())
    storage = new_storage(Path("data"), "many", spaces.Box(0, 9999, (1,)), spaces.Discrete(9999), {})
    observations = np.arange(len(steps) + count, dtype=np.float32)[:, None]
    fill_storage(storage, observations, steps, steps / 2, lengths, lengths == 2)
    added = EpisodeBuffer(
        observations=np.float32([[7], [8]]), actions=[3], rewards=[5.0], terminations=[True], truncations=[False]
    )
    minari.MinariDataset(storage).update_dataset_from_buffer([added])
    *found, last = opened = minari.MinariDataset("data")
    assert (last.id, last.observations.tolist(), last.rewards.tolist()) == (count, [[7], [8]], [5])
    assert np.array_equal(np.concatenate([each.observations for each in found]), observations)
    assert [each.actions.tolist() for each in found] == [
        part.tolist() for part in np.split(steps, lengths.cumsum()[:-1])
    ]
    assert [each.terminations[-1] for each in found] == (lengths == 2).tolist()
    assert found[0].terminations.dtype == bool
    about = list(opened.storage.get_episode_metadata(range(count)))
    assert about == [{"id": index, "total_steps": length} for index, length in enumerate(lengths)]
