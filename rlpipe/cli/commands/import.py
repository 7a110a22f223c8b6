"""`rlpipe import`: turn a table of logged steps into a Minari dataset."""

import argparse
import io
import math
import sys
import tempfile
from pathlib import Path

from rlpipe.cli.arguments import Parser
from rlpipe.spec.console import say
from rlpipe.spec.errors import ConfigError, warn


def main(argv: list[str]) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    _check_options(parser, args)
    out, args.categories = vars(args).pop("out"), dict(args.categories)

    from rlpipe.interop.logs.dataset import Dataset
    from rlpipe.interop.logs.log import Request
    from rlpipe.sources.dataset import require_minari

    require_minari()
    try:
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise ConfigError(f"--out {out} is not empty.\nName a new folder, or delete that one.")
        warnings: list[str] = []
        dataset = Dataset.read(Request(**vars(args)), warnings.append)
        out.parent.mkdir(parents=True, exist_ok=True)
        beside = out if out.is_dir() else out.parent
        with tempfile.TemporaryDirectory(dir=beside, prefix=".import-") as staging:  # a failure leaves nothing
            dataset.write(Path(staging, "data"), out.resolve().name)
            out.mkdir(exist_ok=True)
            Path(staging, "data").replace(out / "data")
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}.\nChoose another --out.") from error
    say("\n".join([*dataset.describe(), f"wrote {out}\n"]), sys.stdout)
    for message in warnings:
        warn(message)


def _parser() -> Parser:
    parser = Parser(
        prog="rlpipe import",
        usage="%(prog)s TABLE --out FOLDER --observation COLUMN... --action COLUMN... --reward COLUMN [options]",
        description="Turn a CSV or Parquet table into a Minari dataset. Each row holds an observation, the action "
        "taken there and the reward that followed.",
    )
    parser.add_argument("table", metavar="TABLE", type=_path, help="a CSV file, or one whose name ends in .parquet")
    parser.add_argument("--out", metavar="FOLDER", type=_path, required=True, help="a new or empty folder")

    def several(option: str, words: str, required: bool = True) -> None:
        parser.add_argument(
            option, metavar="COLUMN", nargs="+", action="extend", default=[], required=required, help=words
        )

    several("--observation", "what was known when the action was chosen")
    parser.add_argument(
        "--categories",
        metavar="COLUMN[=COUNT]",
        type=_with_count,
        nargs="+",
        action="extend",
        default=[],
        help="those columns of --observation that hold a state number or names, and not an amount; State=500 means "
        "the numbers 0 to 499, whether or not all occur",
    )
    several("--action", "what the controller did")
    parser.add_argument("--reward", metavar="COLUMN", required=True, help="what followed the action; more is better")
    parser.add_argument(
        "--episode", metavar="COLUMN", help="names each row's episode; default: only true ends separate them"
    )
    ends = parser.add_mutually_exclusive_group()
    ends.add_argument("--terminated", metavar="COLUMN", help="is 1 at a true end; default: every episode was cut")
    ends.add_argument("--all-terminated", action="store_true", help="every episode's last row is a true end")
    parser.add_argument("--discrete", action="store_true", help="the action is a choice, and not an amount")
    for option, seen in (("--action-low", "least"), ("--action-high", "greatest")):
        words = f"one bound, or one for each action column; default: the {seen} value seen"
        parser.add_argument(option, metavar="NUMBER", nargs="+", type=float, help=words)
    several("--time", "sorts each episode's rows; default: they are in the table's order", required=False)
    parser.add_argument(
        "--time-format", metavar="FORMAT", help="for times like 31/03/2024 14:05: '%%d/%%m/%%Y %%H:%%M'"
    )
    parser.add_argument("--keep-order", action="store_true", help="the order is right, although a time goes back")
    parser.add_argument("--decimal", choices=["point", "comma"], help="default: as the table's numbers show")
    parser.add_argument("--encoding", default="utf-8", help="of a CSV file, such as cp1252 or utf-16; default: utf-8")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _with_count(text: str) -> tuple[str, int | None]:
    name, _, count = text.rpartition("=")
    return (name, int(count)) if name and count.isdecimal() and int(count) else (text, None)


def _check_options(parser: Parser, args: argparse.Namespace) -> None:
    for option, bounds in (("--action-low", args.action_low), ("--action-high", args.action_high)):
        if bounds and len(bounds) not in (1, len(args.action)):
            parser.error(f"{option} takes one number, or one for each column of --action")
        if bounds and not all(math.isfinite(bound) and not (args.discrete and bound % 1) for bound in bounds):
            parser.error(f"{option} takes {'whole' if args.discrete else 'finite'} numbers")
    if args.time and args.keep_order:
        parser.error("--time sorts the rows, so it does not go with --keep-order")
    if args.time_format and len(args.time) != 1:
        parser.error("--time-format goes with one column of --time")
    try:
        io.TextIOWrapper(io.BytesIO(), args.encoding)
    except LookupError:
        parser.error(f"--encoding {args.encoding} is unknown. Common ones are utf-8, cp1252 and utf-16")
