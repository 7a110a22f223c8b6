"""`rlpipe eval`: score a saved policy on fresh episodes."""

import argparse
import contextlib
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.cli.arguments import Parser
from rlpipe.config.playing import acting_overrides, for_playing, ready_to_play, variables_of
from rlpipe.runtime.intervals import interval
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.reports import Counters
from rlpipe.spec.section import parse
from rlpipe.spec.variables import hidden, hiding
from rlpipe.store.checkpoints import Checkpoint, load_checkpoint
from rlpipe.store.orphans import no_orphans


@no_orphans()
def main(argv: list[str]) -> None:
    parser = Parser(prog="rlpipe eval", description="Score a run's policy on fresh episodes.")
    parser.add_argument("run_dir")
    parser.add_argument(
        "overrides", nargs="*", help="changes to env.* and evaluation.* keys, such as env.kwargs.level=3"
    )
    parser.add_argument(
        "--stochastic",
        action=argparse.BooleanOptionalAction,
        help="draw actions from the policy, or take the greedy ones; default: as in the run's evaluations",
    )
    parser.add_argument("--checkpoint", default="best", help="best (the default), latest, or a snapshot's step")
    parser.add_argument("--episodes", type=int, help="default: the run's evaluation.episodes")
    parser.add_argument("--seed", type=int, default=0, help="picks the episodes (default 0)")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    parser.add_argument("--video", metavar="FILE", help="also record one episode, as .webm, .mp4 or .gif")
    parser.add_trust_flags()
    args = parser.parse_intermixed_args(argv)
    if args.episodes is not None and args.episodes < 1:
        parser.error("--episodes must be at least 1")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    overrides = [*acting_overrides(args.stochastic), *args.overrides]
    overrides += [f"evaluation.episodes={args.episodes}"] * bool(args.episodes)
    with contextlib.redirect_stdout(sys.stderr):  # output from the user's code would corrupt the JSON
        saved = for_playing(load_checkpoint(args.run_dir, args.checkpoint), args.run_dir, overrides, args.trust)
        with hiding(variables := variables_of(saved)):
            result = _play(ready_to_play(saved, args.trust), args)
    result["env"] = hidden(result["env"], variables)
    print(json.dumps(result) if args.json else _describe(result))


def _play(saved: Checkpoint, args: argparse.Namespace) -> dict[str, Any]:
    env = parse(EnvConfig, saved.config["env"], "env")
    video = None if args.video is None else _record(saved, Path(args.video).expanduser(), args.seed)

    import torch

    from rlpipe.runtime.scoring import score
    from rlpipe.sources.atari_scores import human_normalised, protocol_name

    torch.set_num_threads(1)  # as in the run's own evaluator
    evaluation = score(saved, args.seed)
    returns = evaluation.returns
    low, high = interval(np.array(returns), np.array(returns)) if len(returns) > 1 else (None, None)
    result: dict[str, Any] = {
        "returns": returns,
        "mean": evaluation.mean,
        "low": low,
        "high": high,
        "episodes": len(returns),
        "std": statistics.pstdev(returns),
        "lengths": evaluation.lengths,
        "env": env.name,
        "checkpoint": args.checkpoint,
        "env_steps": saved.snapshot.counters.env_steps,
        "updates": saved.snapshot.counters.updates,
        "time_s": saved.snapshot.counters.time_s,
        "num_cut": evaluation.num_cut,
        "num_failed_episodes": len(evaluation.failures),
        "success_rate": evaluation.success_rate,
        "info": evaluation.info,
    }
    if env.is_game:
        result |= {"agent_returns": evaluation.agent_returns} | evaluation.duels
    if evaluation.policy_returns:
        result["policy_returns"] = evaluation.policy_returns
    if env.has_rivals:
        result["opponent"] = saved.config["evaluation"]["opponent"]
    if env.protocol:
        result["human_normalised"] = human_normalised(env.game or "", evaluation.mean)
        result["protocol"] = protocol_name(env.protocol, float(saved.config["evaluation"]["epsilon"]))
    if video:
        result["video"] = video
    return result


def _record(saved: Checkpoint, path: Path, seed: int) -> dict[str, Any]:
    from rlpipe.runtime.loggers.video import check_video_path, record

    check_video_path(path)
    episode = record(saved, path, seed)
    return {"path": str(path), "return": episode.total_reward, "length": episode.steps, "whole": episode.ended}


def _describe(result: dict[str, Any]) -> str:
    returns = result["returns"]
    spread = (result["high"] - result["low"] if len(returns) > 1 else 0) or abs(result["mean"]) or 1
    number = f".{min(12, max(2, 1 - math.floor(math.log10(spread))))}f"  # small rewards need more decimals
    age = Counters(env_steps=result["env_steps"], updates=result["updates"]).describe()
    lines = [
        f"{result['env']}, checkpoint {result['checkpoint']} ({age})",
        f"mean return {result['mean']:{number}} over {len(returns)} episodes "
        f"(standard deviation {result['std']:{number}}, from {min(returns):g} to {max(returns):g})",
    ]
    if result["low"] is not None:
        lines.append(f"95% interval of the mean: {result['low']:{number}} to {result['high']:{number}}")
    if "opponent" in result and "elo" not in result:
        lines.append(f"each team in turn played against {result['opponent'] or 'random players'}")
    elif "opponent" in result:
        lines.append(
            f"against {result['opponent'] or 'a random player'}, from both seats: {result['win_rate']:.1%} won, "
            f"{result['draw_rate']:.1%} drawn, {result['loss_rate']:.1%} lost (Elo {result['elo']:+,.0f})"
        )
    lines += [f"mean return of {agent} {mean:.4g}" for agent, mean in result.get("agent_returns", {}).items()]
    lines += [f"mean return of the policy {name} {x:.4g}" for name, x in result.get("policy_returns", {}).items()]
    if result["success_rate"] is not None:
        lines.append(f"success rate {result['success_rate']:.1%}")
    lines += [f"mean {key} {mean:.4g}" for key, mean in result["info"].items()]
    if result["num_cut"]:
        lines.append(f"{result['num_cut']} of the episodes were cut at evaluation.max_episode_steps")
    if result["num_failed_episodes"]:
        lines.append(f"the environment raised in {result['num_failed_episodes']} of the episodes")
    if result.get("human_normalised") is not None:
        lines.append(f"human-normalised score {result['human_normalised']:.1%}")
    if "protocol" in result:
        lines.append(f"protocol: {result['protocol']}")
    if video := result.get("video"):
        extent = "an episode of" if video["whole"] else "an episode's first"
        lines.append(f"video: {video['path']}, {extent} {video['length']:,} steps with return {video['return']:g}")
    return "\n".join(lines)
