"""`rlpipe actor`: join a run through Redis, as an env runner outside its cluster."""

import re
import signal
import sys
from typing import NoReturn

from rlpipe.api.interrupts import Interrupted
from rlpipe.cli.arguments import Parser


class _DiscreetParser(Parser):
    def error(self, message: str) -> NoReturn:
        super().error(re.sub(r"\S*(://|@).*", "<URL>", message))  # a misplaced URL may hold the password


def main(argv: list[str]) -> None:
    parser = _DiscreetParser(prog="rlpipe actor", description="Join a run with transport=redis as an env runner.")
    parser.add_argument("--url", required=True, help="redis://HOST:PORT; a password goes in RLPIPE_REDIS_PASSWORD")
    parser.add_argument("--name", default="rlpipe", help="the run's transport.name (default rlpipe)")
    parser.add_argument("--num-envs", type=int, metavar="N", help="default: cluster.num_envs_per_env_runner")
    parser.add_argument(
        "--wait",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="how long to wait for a run to start or come back (default 3600)",
    )
    parser.add_argument(
        "--allow", action="append", default=[], metavar="MODULE", help="an installed module that the run may import"
    )
    parser.add_trust_flags()
    args = parser.parse_args(argv)
    if args.num_envs is not None and args.num_envs < 1:
        parser.error("--num-envs must be at least 1")
    if not args.wait > 0:
        parser.error("--wait must be above 0")
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, _leave)

    from rlpipe.runtime.redis.guest import Guest
    from rlpipe.runtime.redis.link import resolve

    Guest(resolve(args.url)[1], args.name, args.num_envs, args.allow, args.wait, _say, args.trust).serve()


def _leave(signum: int, frame: object) -> NoReturn:
    raise Interrupted(signum)  # an actor has nothing to save


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
