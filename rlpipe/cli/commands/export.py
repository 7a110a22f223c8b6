"""`rlpipe export`: write a run's policy in a form that other programs load."""

import argparse
import dataclasses
import tempfile
from pathlib import Path

from rlpipe.cli.arguments import Parser
from rlpipe.config.playing import acting_overrides, for_playing, ready_to_play, variables_of
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.variables import hiding
from rlpipe.store.checkpoints import Checkpoint, load_checkpoint
from rlpipe.store.orphans import no_orphans
from rlpipe.store.trust import ACTING, admit

_FILES_OF_AN_RL_MODULE = {"class_and_ctor_args.pkl", "metadata.json", "module_state.pkl"}


@no_orphans()
def main(argv: list[str]) -> None:
    parser = Parser(prog="rlpipe export", description="Write a run's policy for RLlib or onnxruntime, or its episodes.")
    parser.add_argument("run_dir")
    parser.add_argument("--format", required=True, choices=["rllib", "onnx", "minari"])
    parser.add_argument("--out", required=True, help="a folder for rllib and minari, a file for onnx")
    parser.add_argument("--agent", help="export the policy that plays this agent, if the run has several")
    parser.add_argument(
        "--episodes", type=int, help="how many episodes to write for minari; default: the run's evaluation.episodes"
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed of the episodes for minari (default 0)")
    parser.add_argument("--checkpoint", default="best", help="best (the default), latest, or a snapshot's step")
    parser.add_argument(
        "--stochastic",
        action=argparse.BooleanOptionalAction,
        help="draw actions from the policy, or take the greedy ones; default: as in the run's evaluations",
    )
    parser.add_trust_flags()
    args = parser.parse_args(argv)
    if args.episodes is not None and (args.episodes < 1 or args.format != "minari"):
        parser.error("--episodes goes with --format minari, and must be at least 1")
    if args.seed < 0:
        parser.error("--seed must be at least 0")
    saved, out = load_checkpoint(args.run_dir, args.checkpoint), Path(args.out).expanduser().absolute()
    policy = saved.policy_of(args.agent)
    if args.format == "minari":
        saved = for_playing(saved, args.run_dir, acting_overrides(args.stochastic), args.trust)
    else:
        saved = dataclasses.replace(saved, config=admit(saved.config, args.run_dir, args.trust, ACTING)).for_agent(
            args.agent
        )
    try:
        _check_place(args.format, out)
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as staging:  # a failure leaves nothing
            made = Path(staging, "policy")
            if args.format == "minari":
                _write_episodes(saved, policy, made, out.name, args)
            else:
                _write(args.format, saved, made, args.stochastic)
            if out.is_dir():
                for file in made.iterdir():
                    file.replace(out / file.name)
            else:
                made.replace(out)
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}.\nChoose another --out.") from error
    print(f"wrote {out}, from checkpoint {args.checkpoint} ({saved.counters_of(policy).describe()})")


def _check_place(kind: str, out: Path) -> None:
    if kind == "onnx" and out.is_dir():
        raise ConfigError(f"--out {out} is a folder.\nName a file, such as {out / 'policy.onnx'}.")
    if kind == "minari" and out.exists() and (out.is_file() or any(out.iterdir())):
        raise ConfigError(f"--out {out} is not empty.\nName a new folder.")
    if kind == "rllib" and out.exists() and (out.is_file() or {f.name for f in out.iterdir()} - _FILES_OF_AN_RL_MODULE):
        raise ConfigError(f"--out {out} holds something else.\nName a new folder, or an earlier export.")


def _write_episodes(saved: Checkpoint, policy: str, path: Path, name: str, args: argparse.Namespace) -> None:
    from rlpipe.interop.minari_folder import write_minari

    with hiding(variables_of(saved)):
        returns = write_minari(ready_to_play(saved, args.trust), policy, path, name, args.episodes, args.seed)
    print(f"{len(returns)} episodes, with a mean return of {sum(returns) / len(returns):.2f}")


def _write(kind: str, saved: Checkpoint, path: Path, stochastic: bool | None) -> None:
    if kind == "onnx":
        from rlpipe.interop.onnx_file import write_onnx

        write_onnx(saved, path, stochastic)
        return
    from rlpipe.interop.baselines import quiet_rllib

    with quiet_rllib():
        from rlpipe.interop.rl_module import write_rl_module

        write_rl_module(saved, path, stochastic)
