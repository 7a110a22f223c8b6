"""`rlpipe plan`: measure and size a run before starting it."""

import dataclasses
import datetime
import json
import math
from typing import Any

from rlpipe.cli.arguments import Parser
from rlpipe.compat import machine
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.spec import resources
from rlpipe.spec.config import ClusterConfig
from rlpipe.spec.errors import ConfigError, warn
from rlpipe.spec.section import parse


def main(argv: list[str]) -> None:
    parser = Parser(prog="rlpipe plan", description="Time one runner and one learner here, and size the whole run.")
    parser.add_argument("overrides", nargs="*", help="the same overrides as for training")
    parser.add_argument("--config-dir")
    parser.add_argument("--seconds", type=float, default=5, help="how long to measure (default 5)")
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    args = parser.parse_intermixed_args(argv)
    if not 0 < args.seconds < math.inf:
        parser.error("--seconds must be above 0")
    values, choices = compose(args.overrides, args.config_dir)
    # The run may be meant for a larger machine, so only the one runner and learner that we time must fit on this one.
    is_remote = bool(values.pop("launch", None) or values["cluster"].get("address"))
    job = prepare(values | {"run_dir": None, "transport": {"kind": "ray"}}, choices, warn, on_this_machine=False)
    if job.workers:
        raise ConfigError("only rlpipe's own algorithms can be planned.\nTime a baseline with stop.time_s=30.")

    import torch

    from rlpipe.config.sizing import measure, plan
    from rlpipe.runtime.ray.process import enter

    config, cluster = job.config, job.config.cluster
    enter(job, cluster.num_threads_per_learner)
    here = config.model_copy(update={"replay": config.replay.model_copy(update={"capacity": 100_000})})
    if resources.num_gpus(cluster) and not torch.cuda.is_available():
        warn("this machine has no GPU, so the times are those of its CPU.")
        on_cpu = cluster.model_dump() | {"num_gpus_per_learner": 0, "num_gpus_per_env_runner": 0}
        here = here.model_copy(update={"cluster": parse(ClusterConfig, on_cpu)})
    costs = measure(dataclasses.replace(job, config=here), args.seconds)
    sized = plan(config, costs, math.inf if is_remote else machine.num_cores())
    limits = [config.stop.time_s, config.stop.env_steps and config.stop.env_steps / sized.steps_per_s]
    result = dataclasses.asdict(sized) | {
        "runner_steps_per_s": 1 / costs.runner_s,
        "learner_steps_per_s": 1 / costs.learner_s,
        "replay_bytes": costs.replay_bytes * config.replay.capacity,
        "process_bytes": resources.process_bytes(cluster),
        "time_s": min(filter(None, limits), default=None),
    }
    print(json.dumps(result) if args.json else _describe(result, cluster))


def _describe(result: dict[str, Any], cluster: ClusterConfig) -> str:
    seconds = result["time_s"]
    lines = {
        "one runner": f"makes {result['runner_steps_per_s']:,.0f} env steps/s",
        "one learner": f"keeps up with {result['learner_steps_per_s']:,.0f} env steps/s, "
        f"which takes {result['runners_per_learner']:.1f} runners",
        "this run": f"{result['steps_per_s']:,.0f} env steps/s with {cluster.num_env_runners} runner(s) and "
        f"{cluster.num_learners} learner(s), held back by {result['bottleneck']}",
        "memory": f"{result['replay_bytes'] / 1e9:.2f} GB for the replay, {result['process_bytes'] / 1e9:.1f} GB for "
        "the processes",
        "traffic": f"{result['experience_bytes_per_s'] / 1e6:,.1f} MB/s of experience, "
        f"{result['weight_bytes_per_s'] / 1e6:,.1f} MB/s of weights",
        "time": f"at most {datetime.timedelta(seconds=round(seconds))}" if seconds else "no limit is set",
    }
    caveat = ["The exchange of gradients between learners is not counted."] * (cluster.num_learners > 1)
    caveat += ["Central inference is not counted: the runner was timed with its own network."] * bool(
        cluster.num_inference_servers
    )
    return "\n".join([*(f"{name:12} {text}" for name, text in lines.items()), *caveat])
