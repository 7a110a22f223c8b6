"""`rlpipe report`: curves and statistics of runs and sweeps, as one page."""

import sys
from pathlib import Path

from rlpipe.cli.arguments import Parser
from rlpipe.report.runs import load_runs
from rlpipe.spec.errors import ConfigError
from rlpipe.store.buckets import write_atomically


def main(argv: list[str]) -> None:
    parser = Parser(prog="rlpipe report", description="Compare runs, finished or live, in one self-contained page.")
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run, a sweep, or any folder or URL with runs below it"
    )
    parser.add_argument(
        "--out", default="report.html", metavar="FILE.html", help="default: report.html; SVG and CSV go to FILE-files/"
    )
    args = parser.parse_intermixed_args(argv)
    out = Path(args.out).expanduser()
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        parser.error(f"--out {args.out} is not the name of an .html file")
    runs, problems = load_runs(args.folders)
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)

    from rlpipe.report.page import files_named_in, make_report

    report = make_report(runs, problems)
    folder = out.with_name(f"{out.stem}-files")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = files_named_in(out.read_text(encoding="utf-8", errors="replace")) if out.is_file() else set()
        for name in earlier - report.files.keys():  # remove an earlier report's files, which would look current
            (folder / name).unlink(missing_ok=True)
        for path, text in {**{folder / name: text for name, text in report.files.items()}, out: report.html}.items():
            write_atomically(path, text.encode(errors="replace"))  # a folder's name may not be UTF-8
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}.\nChoose another --out.") from error
    print(f"report of {len(runs)} run{'s' * (len(runs) > 1)}: {out}\nits figures and tables: {folder}")
