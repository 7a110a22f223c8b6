"""`rlpipe launch`: run a job on a cloud, Kubernetes or Slurm cluster, and look after it."""

import argparse
import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rlpipe.api.interrupts import Interrupted
from rlpipe.cli.arguments import Parser
from rlpipe.launch import lifecycle
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import say
from rlpipe.launch.target import Target
from rlpipe.spec.errors import ConfigError, RunError
from rlpipe.spec.secrets import redacted

_VERBS = {
    "status": "say whether the job is running",
    "logs": "print what the job has printed",
    "fetch": "copy the results to this machine",
    "down": "let the job save, and take the cluster down",
    "up": "start the launch again; the run continues from its last checkpoint",
}


def main(argv: list[str]) -> None:
    if argv and argv[0] in _VERBS:
        _manage(argv[0], argv[1:])
    else:
        _launch(argv)


def _launch(argv: list[str]) -> None:
    parser = Parser(
        prog="rlpipe launch",
        description="Start a cluster, run the job on it, take it down, and fetch the results.",
        epilog="afterwards:\n"
        + "\n".join(f"  rlpipe launch {f'{verb} FOLDER':<15}{does}" for verb, does in _VERBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="with cluster=aws, gcp, kubernetes or slurm")
    parser.add_argument("-m", "--multirun", action="store_true", help="run a sweep")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder of your own configs, to send with the job")
    parser.add_argument("--dry-run", action="store_true", help="write the files and print the commands; start nothing")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="where to write the launch's files (default outputs/launch/NAME)"
    )
    parser.add_argument("--address", metavar="URL", help="with cluster=existing: Ray's Jobs API, http://HOST:8265")
    _add_start_options(parser)
    args = parser.parse_intermixed_args(argv)

    from rlpipe.launch.planner import make_plan

    options = {name: getattr(args, name) for name in ("multirun", "config_dir", "address", "out", "dry_run", "keep")}
    target = lifecycle.open_target(*make_plan(args.overrides, _warn, **options))
    if lifecycle.was_started(target.folder):
        raise ConfigError(
            f"{target.folder} belongs to an earlier launch.\n"
            f"Choose another launch.name or --out, or continue that one: {lifecycle.command(target, 'up')}"
        )
    if args.dry_run:
        target.write()
        say(f"{target.describe()}\nthe job: {shlex.join(['rlpipe', *map(_shown, target.plan.arguments)])}")
        say("files:\n" + "\n".join(f"  {target.folder / name}" for name in target.files))
        for title, steps in (("to start", target.up()), ("at the end", target.down())):
            if steps:
                say(f"{title}:\n" + "\n".join(f"  {shlex.join(step.words)}" for step in steps))
        return
    target.check()
    lifecycle.check_unused(target)
    target.write()
    _start(target, args)


def _manage(verb: str, argv: list[str]) -> None:
    parser = Parser(prog=f"rlpipe launch {verb}", description=_VERBS[verb].capitalize() + ".")
    parser.add_argument("folder", type=Path, help="the launch's folder, such as outputs/launch/NAME")
    if verb == "logs":
        parser.add_argument(
            "-f", "--follow", action="store_true", help="keep printing until the job ends; Ctrl-C leaves it running"
        )
    elif verb == "fetch":
        parser.add_argument("--out", type=Path, metavar="DIR", help="default FOLDER/results")
    elif verb == "down":
        parser.add_argument(
            "--force",
            action="store_true",
            help="do not wait for the job to save; results that are not yet in the bucket are lost",
        )
    elif verb == "up":
        parser.add_argument("--ssh-cidr", metavar="RANGE", help="a new launch.ssh_cidr, if your address has changed")
        _add_start_options(parser)
    args = parser.parse_args(argv)
    plan = Plan.load(args.folder)
    if verb == "up" and args.ssh_cidr:
        plan = plan.model_copy(update={"settings": plan.settings | {"ssh_cidr": args.ssh_cidr}})
    target = lifecycle.open_target(plan, args.folder)
    if verb == "up":
        if unset := target.plan.placeholders:
            raise ConfigError(f"this dry run wrote a placeholder for launch.{unset[0]}.\nSet it, and launch again.")
        target.check_variables()
        target.check()
        if not lifecycle.was_started(target.folder):
            lifecycle.check_unused(target)
        with contextlib.closing(target):
            if (state := target.state()).live or state.phase == "unknown":
                raise ConfigError(f"the job is {state}.\nEnd it first: {lifecycle.command(target, 'down')}")
        target.plan.save(target.folder)  # saves what `check` filled in, such as kubectl's context
        _start(target, args)
        return
    if not lifecycle.was_started(target.folder):
        raise ConfigError(f"{args.folder} was never started.\nStart it: {lifecycle.command(target, 'up')}")
    with contextlib.closing(target), _signals(target):
        if verb == "status":
            say(f"{target.plan.describe()}\njob: {lifecycle.status_of(target)}")
            left = target.exists() and f"{target.describe_cluster()}, until {lifecycle.command(target, 'down')}"
            say(f"cluster: {left or 'none'}")
        elif verb == "logs":
            lifecycle.follow(target) if args.follow else say(lifecycle.log_of(target), end="")
        elif verb == "fetch":
            say(f"results: {lifecycle.fetch(target, args.out)}")
        else:
            lifecycle.end(target, args.force)
            say(f"{target.plan.name} is down; the results stay in {target.plan.run_dir}")


def _add_start_options(parser: Parser) -> None:
    parser.add_argument("-y", "--yes", action="store_true", help="start without asking")
    parser.add_argument("--keep", action="store_true", help="leave the cluster up when the job ends")
    parser.add_argument("--detach", action="store_true", help="return once the job is submitted")


def _start(target: Target, args: argparse.Namespace) -> None:
    target.check_files()
    say(f"{target.describe()}\nlaunch folder: {target.folder}")
    if not args.yes:
        try:
            answer = input("start it? [y/N] ")
        except EOFError:
            say("")
            raise ConfigError(
                "nothing was started, since nobody answered.\nAdd --yes to start without the question."
            ) from None
        if answer.strip().lower() not in ("y", "yes"):
            raise RunError("nothing was started.")
    with contextlib.closing(target), _signals(target):
        lifecycle.run(target, args.keep, args.detach)


@contextlib.contextmanager
def _signals(target: Target) -> Iterator[None]:
    """Handle signals so that none ends the command while machines are still running.

    SIGINT and SIGTERM raise Interrupted, so that the cluster is taken down. SIGHUP redirects the output to the log.
    """

    deaf_until = 0.0

    def interrupt(signum: int, frame: object) -> None:
        nonlocal deaf_until
        if time.monotonic() > deaf_until:
            deaf_until = time.monotonic() + 1  # wrappers such as `timeout` send one signal twice
            raise Interrupted(signum)

    def carry_on(signum: int, frame: object) -> None:  # the terminal has closed
        with target.shell.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)

    handlers = {signal.SIGINT: interrupt, signal.SIGTERM: interrupt, signal.SIGHUP: carry_on}
    before = {signum: signal.signal(signum, handler) for signum, handler in handlers.items()}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)


def _shown(argument: str) -> str:
    key, equals, value = argument.partition("=")
    return f"{key}{equals}{redacted({key: value})[key]}"


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)
