"""`rlpipe estimate`: a saved policy's value, from logged episodes and without an environment."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from typing import Any

from rlpipe.cli.arguments import Parser
from rlpipe.spec.errors import warn
from rlpipe.store.checkpoints import Checkpoint, load_checkpoint
from rlpipe.store.trust import ACTING, admit

_METHODS = {"table": "a table of states and actions", "smooth": "smooth functions of the state and action"}


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="rlpipe estimate",
        description="Estimate a run's policy's discounted value from the first states of logged episodes, beside the "
        "logged controller's. No environment is needed.",
    )
    parser.add_argument("run_dir")
    parser.add_argument("--data", metavar="FOLDER", required=True, help="a Minari dataset, as `rlpipe import` writes")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--checkpoint", default="best", help="best (the default), latest, or a snapshot's step")
    parser.add_argument("--agent", help="where the run has several policies: an agent that the wanted one plays")
    parser.add_argument(
        "--gamma", type=float, help="the discount, to compare runs that differ in it; default: the run's"
    )
    parser.add_argument(
        "--stochastic",
        action=argparse.BooleanOptionalAction,
        help="draw actions from the policy, or take the greedy ones; default: as in the run's evaluations",
    )
    parser.add_argument("--seed", type=int, default=0, help="for the fits and a random policy's draws (default 0)")
    parser.add_trust_flags()
    args = parser.parse_args(argv)
    if args.gamma is not None and not 0 <= args.gamma <= 1:
        parser.error("--gamma must be from 0 to 1")
    if not 0 <= args.seed < 2**63:
        parser.error("--seed must be from 0 to 2^63 - 1")
    with contextlib.redirect_stdout(sys.stderr):  # the prints of the user's code would spoil the JSON
        saved = load_checkpoint(args.run_dir, args.checkpoint)
        saved = dataclasses.replace(saved, config=admit(saved.config, args.run_dir, args.trust, ACTING))
        result = _estimate(saved.for_agent(args.agent), args)
    print(json.dumps(result) if args.json else _describe(result, args), flush=True)
    for message in result["warnings"]:
        warn(message)


def _estimate(saved: Checkpoint, args: argparse.Namespace) -> dict[str, Any]:
    from rlpipe.sources.dataset import Logs

    episodes = Logs("--data", args.data).read(saved.spec)

    # These load torch, which a wrong dataset need not wait for.
    import numpy as np

    from rlpipe.estimates.choices import choices_of
    from rlpipe.estimates.estimate import check_gamma, estimate
    from rlpipe.runtime.rebuild import Randomness, algorithm_from

    algorithm = algorithm_from(saved.config, saved.spec, saved.snapshot.counters)
    gamma = float(algorithm.settings.gamma if args.gamma is None else args.gamma)
    check_gamma(gamma, episodes)
    randomness, rng = Randomness.of(saved.config).chosen(args.stochastic), np.random.default_rng(args.seed)
    choices = choices_of(algorithm, saved.snapshot.weights, randomness, episodes, rng)
    found = dataclasses.asdict(estimate(saved.spec, episodes, choices, gamma, args.seed))
    sizes = {"steps": len(episodes.reward), "episodes": len(episodes), "num_cut": int((~episodes.terminated).sum())}
    return found | sizes | {"gamma": gamma, "checkpoint": args.checkpoint}


def _describe(result: dict[str, Any], args: argparse.Namespace) -> str:
    size = max(abs(result[key]) for key in ("value", "low", "high", "logged_value")) or 1
    number = f"z,.{min(12, max(0, 3 - math.floor(math.log10(size))))}f"  # four digits of the largest

    def figure(prefix: str, has_interval: bool = True) -> str:
        value, low, high = (format(result[prefix + key], number) for key in ("value", "low", "high"))
        return value + f" (95% interval: {low} to {high})" * has_interval

    are_several = result["episodes"] > 1
    episodes = f"{result['episodes']:,} episode{'s' * are_several}, {result['num_cut']:,} of them cut"
    parts = f"            {result['logged_return']:{number}} was logged; the rest is fitted, for after the cuts"
    lines = [
        f"Logs        {args.data}: {result['steps']:,} steps in {episodes}",
        f"Value       the discounted reward from the logged first states, with gamma {result['gamma']:g}",
        f"Policy      {figure('')}, for checkpoint {args.checkpoint} of {args.run_dir}",
        f"Controller  {figure('logged_', are_several)}",
        *[parts] * bool(result["num_cut"]),
        f"Coverage    {result['coverage']:.1%} of the policy's discounted future stays within the logs",
        f"Fit         {_METHODS[result['method']]}",
        f"Verdict     {_verdict(result)}",
    ]
    return "\n".join(lines)


def _verdict(result: dict[str, Any]) -> str:
    from rlpipe.estimates.estimate import ENOUGH_COVERAGE

    if result["coverage"] < ENOUGH_COVERAGE:
        return "none: the policy leaves the data, so its estimate cannot be trusted"
    if result["warnings"]:
        return "none: see the warning"
    if result["episodes"] == 1:
        return "none: one episode cannot show how much the controller's results vary"
    if result["low"] > result["logged_high"]:
        return "the policy is better than the controller"
    if result["high"] < result["logged_low"]:
        return "the policy is worse than the controller"
    return "the intervals overlap, so these logs do not show which is better"
