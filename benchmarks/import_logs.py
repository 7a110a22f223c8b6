"""The CPU time and peak memory of `rlpipe import`, on tables of long and of short episodes."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

OBSERVATIONS = [f"Sensor {index}" for index in range(8)]
ACTIONS = ["Valve", "Pump"]
# The rows of an episode, the file, and whether it is untidy: interleaved, with decimal commas and dates to sort by.
CASES = {
    "long": (1000, "log.csv", False),
    "short": (5, "log.csv", False),
    "untidy": (5, "log.csv", True),
    "parquet": (5, "log.parquet", False),
}
ROWS_AT_ONCE = 100_000


def write_table(path: Path, rows: int, length: int, is_untidy: bool) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    numbers = {name: pa.array(rng.normal(0, 50, ROWS_AT_ONCE).round(4)) for name in [*OBSERVATIONS, *ACTIONS, "Score"]}
    if path.suffix == ".csv":
        mark = "," if is_untidy else "."
        numbers = {name: pc.replace_substring(each.cast(pa.string()), ".", mark) for name, each in numbers.items()}

    def piece(start: int) -> pa.Table:
        row = np.arange(start, start + ROWS_AT_ONCE)
        step, episode = np.divmod(row, rows // length) if is_untidy else np.divmod(row, length)[::-1]
        time = np.datetime64("2024-01-01T00:00:00") + 60 * step if is_untidy else step
        return pa.table({"Time": time, "Batch": episode} | numbers).slice(0, rows - start)

    if path.suffix == ".csv":
        options = pyarrow.csv.WriteOptions(delimiter=";" if is_untidy else ",", quoting_style="none")
        writer = pyarrow.csv.CSVWriter(path, piece(0).schema, write_options=options)
    else:
        writer = pyarrow.parquet.ParquetWriter(path, piece(0).schema)
    with writer:
        for start in range(0, rows, ROWS_AT_ONCE):
            writer.write_table(piece(start))


def measure(case: str, rows: int) -> str:
    length, name, is_untidy = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, because a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_table, args=(Path(folder, name), rows, length, is_untidy))
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "rlpipe", "import", name, "--out", "plant", "--episode", "Batch"]
        command += ["--observation", *OBSERVATIONS, "--action", *ACTIONS, "--reward", "Score"]
        with subprocess.Popen(command + ["--time", "Time"] * is_untidy, cwd=folder, stdout=subprocess.DEVNULL) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"the import of {case} failed")
        size = sum(path.stat().st_size for path in Path(folder, "plant/data").iterdir())
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    return (
        f"{case:8}{rows:>12,} rows {seconds:6.1f} CPU s {peak / 1e6:6,.0f} MB at the peak {size / 1e6:6,.0f} MB on disk"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--rows", nargs="+", type=int, default=[1_000_000, 10_000_000])
    args = parser.parse_args()
    for rows in args.rows:
        for case in args.cases:
            print(measure(case, rows), flush=True)
