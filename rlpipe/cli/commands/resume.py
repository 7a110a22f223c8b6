"""`rlpipe resume`: continue a killed, interrupted or finished run or sweep."""

from rlpipe.cli.arguments import Parser
from rlpipe.store import remote


def main(argv: list[str]) -> None:
    parser = Parser(prog="rlpipe resume", description="Continue a run or a sweep from its last checkpoint.")
    parser.add_argument("run_dir", help="its folder or URL")
    parser.add_argument("overrides", nargs="*", help="such as stop.env_steps=2e6 or cluster.num_learners=2")
    parser.add_trust_flags()
    args = parser.parse_intermixed_args(argv)
    if remote.exists(f"{args.run_dir.rstrip('/')}/sweep.json"):
        from rlpipe.api import sweep

        sweep.resume(args.run_dir, args.overrides, args.trust)
    else:
        from rlpipe.api.train import resume

        resume(args.run_dir, args.overrides, trust=args.trust)
