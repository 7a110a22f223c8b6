"""The typed schema of an experiment's settings.

The defaults are in conf/. `make docs` writes docs/settings.md from this schema and those defaults.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_serializer

from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.section import Count, Fraction, Positive, ScheduledSection, Section, Target, Whole
from rlpipe.spec.variables import Path

BUDGETS = "stop.env_steps", "stop.updates"
HELD_OUT = "held_out"  # the `evaluation.metric` of a run without an environment


class DataConfig(Section):
    """The logs that `algorithm=bc` and `algorithm=iql` learn from. See docs/from_logs.md.

    Attributes:
        path: The folder or the id of a Minari dataset on this machine, such as one that `rlpipe import` has written.
            The run then takes no env steps, and uses an environment only for evaluation. Its schedules, its curves and
            all keys that end in `_env_steps` count updates instead.
        held_out: Under `env=none`, the share of the episodes that is not trained on. It is at least four episodes, and
            otherwise at most about 100,000 steps. Half of these episodes are used to choose the best policy, and the
            other half to score it.
    """

    path: str | None = None
    held_out: Annotated[Positive, Field(le=0.5)] = 0.1


# The keys of `NetworkConfig` that change how images are read.
IMAGE_KEYS = "conv_filters", "pooled_filters", "keypoints", "halve_images", "subtract_background"


class NetworkConfig(Section):
    """The network that reads the observations.

    Attributes:
        encoder: The built-in encoder. `auto` is `small_cnn` for images and `mlp` for everything else, except that
            boards and grids of objects get layers that suit them. See docs/configuration.md#network.
        conv_filters: Convolutions to use in place of the encoder's own, as `[[filters, kernel, stride], ...]`.
        pooled_filters: An extra convolution of each image, as `[filters, kernel, stride]`. Each filter's strongest
            response anywhere in the image is appended to the features. See docs/configuration.md#pooled-filters.
        keypoints: An extra convolution of each image, as `[filters, kernel, stride]`. The row and the column at which
            each filter responds are appended to the features. See docs/configuration.md#keypoints.
        halve_images: Whether to average each 2x2 square of pixels first, which quarters the work of the first
            convolution. If the height or the width is odd, a few pixels may differ by 1 between a GPU and a CPU.
        subtract_background: Whether to subtract each pixel's median, which is taken from the first batch and saved with
            the policy. It suits a fixed camera.
        hidden: The widths of the dense layers. `null` is `[128, 128]` without images, and otherwise one layer that
            suits the convolutions.
        head_hidden: The widths of the hidden layers in a Q-learning head, or in each of its two streams if it is
            dueling. RLlib's baselines use it for their heads too.
        layer_norm: Whether LayerNorm follows each dense layer.
        precision: The number type in which the encoder computes. `auto` is `bfloat16` where the hardware supports it.
        normalize: Whether inputs are standardised by statistics of the run's data, instead of being scaled by their
            declared bounds. A list, such as `[obs/position]`, limits this to those parts of the observation. `auto` is
            true, except for RLlib's baselines. See docs/environments.md#scales.
        critic_only: Keys of a Dict observation that the critic reads and the actor does not. See
            docs/ppo.md#observations-that-only-the-critic-sees.
        freeze: The parts of the module that do not train, such as `[encoder]`. Their statistics stay as they are too.
            See docs/fine_tuning.md#freezing-a-part.
        _target_: The import path of a subclass of `rlpipe.Network` to use in place of the encoder. See
            docs/extending.md#a-network.
        kwargs: Arguments for the class that `network._target_` names.
    """

    encoder: Literal["auto", "mlp", "small_cnn", "nature_cnn", "impala_cnn"]
    conv_filters: list[tuple[Count, Count, Count]] | None
    halve_images: bool
    subtract_background: bool
    hidden: list[Count] | None
    head_hidden: list[Count]
    layer_norm: bool
    precision: Literal["float32", "bfloat16", "auto"]
    pooled_filters: tuple[Count, Count, Count] | None = None
    keypoints: tuple[Count, Count, Count] | None = None
    normalize: bool | list[str] = True
    critic_only: list[str] = []
    freeze: list[str] = []
    target: Target | None = Field(default=None, alias="_target_")
    kwargs: dict[str, Any] = {}


class FineTuningConfig(Section):
    """How soon a policy that was loaded with `init_from` may change. See docs/fine_tuning.md.

    Attributes:
        hold_steps: Until the run has taken this many env steps, only the critics learn. `auto` is the replay's warm-up
            plus the time for 2,500 updates, or for 20 rounds of an on-policy algorithm. The time after the warm-up is
            at most a quarter of the budget. `auto` is 0 unless the whole policy was loaded.
        ramp_steps: The env steps after `fine_tuning.hold_steps` over which the policy's updates grow from zero to their
            full size. `auto` is twice as long as the critics trained alone. Q-learning has no separate critic, and its
            `auto` is at most 20,000.
    """

    hold_steps: Whole = 0
    ramp_steps: Whole = 0


class ReplayConfig(ScheduledSection):
    """The store of past steps from which off-policy algorithms draw their batches.

    Attributes:
        enabled: Whether the run has a replay. On-policy algorithms turn it off themselves, by choosing `replay=none`.
        prioritized: True draws steps with larger errors more often. False draws them uniformly, and ignores
            `replay.alpha` and `replay.beta`.
        capacity: The most env steps that are stored, summed over all learners. Each episode's last observation counts
            as one more step. `auto` is 200,000, or 256 for each environment if that is more. It is then reduced to use
            at most a quarter of the machine's memory, but is at least twice `replay.learning_starts`.
        learning_starts: The env steps to collect before the first update. The default is reduced for a short run. See
            docs/configuration.md#short-runs.
        samples_per_insert: The steps that are trained on for each env step after `replay.learning_starts`, not counting
            burn-in. The faster of the learner and the runners waits to keep this ratio. `null` lets both run freely.
        max_samples_per_insert: If set, the learner also trains whenever it would wait for the runners, up to this
            ratio. It has no effect unless it is above `replay.samples_per_insert`, nor in an inline run, which never
            waits. See docs/environments.md#slow-and-heavy-simulators.
        alpha: The exponent of the priorities. With 0, all steps are equally likely to be drawn.
        beta: The exponent of the importance weights. With 1, they correct in full for drawing by priority.
        compress_frames: Whether Atari frames are compressed with LZ4. The memory check before a run assumes that a
            frame shrinks to 40% of its 7,056 bytes, and `rlpipe plan` measures the real size. If the installed lz4
            package does not export its C functions, the frames stay uncompressed.
        device: Where observations are stored. `cuda` keeps them uncompressed on the learner's GPU, and `auto` does so
            if they need at most half of its free memory. A saved replay opens on either device. See
            docs/performance.md#on-a-gpu.
        demonstrations: The folder or the id of a Minari dataset on this machine, which the run learns from as well as
            from its own experience. Nothing is downloaded. See docs/demonstrations.md.
        demonstration_share: The chance that an item of a batch comes from the demonstrations.
        hindsight: Whether most replayed steps get a goal that the agent achieved later in their episode. `auto` is true
            where observations have `achieved_goal` and `desired_goal`, the environment has `compute_reward`, and the
            algorithm replays transitions. See docs/hindsight.md.
    """

    _fixed: ClassVar[tuple[str, ...]] = ("alpha", "samples_per_insert", "max_samples_per_insert")

    enabled: bool = True
    prioritized: bool
    capacity: Count
    learning_starts: Count
    samples_per_insert: Positive | None
    max_samples_per_insert: Positive | None = None
    alpha: Fraction
    beta: Fraction
    compress_frames: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    demonstrations: str | None = None
    demonstration_share: Annotated[Fraction, Field(lt=1)] = 0.25
    hindsight: bool = False

    @property
    def spare_ratio(self) -> float | None:
        """The value of `max_samples_per_insert` if it is above `samples_per_insert`, and otherwise None."""
        usual, most = self.samples_per_insert, self.max_samples_per_insert
        return most if self.enabled and usual and most and most > usual else None


class ClusterConfig(Section):
    """The processes of a run, and the hardware that they use. Env runners play the environment, and learners train.

    Attributes:
        runtime: `ray` gives each worker a process. `inline` runs everything in one process, and on a CPU the same seed
            then reproduces a run.
        num_env_runners: The number of env runners. `auto` is half the cores, at most 4 for each learner. If the runners
            would keep the learner waiting, `auto` doubles the runners and halves the copies of the environment in each.
            See docs/performance.md#threads-and-runners. rlpipe warns if there are more runners than cores, and refuses
            more than 16 workers for each core. The number can be 0 only with Redis. A run from `data.path` has none.
        num_envs_per_env_runner: The copies of the environment in each runner, which share one forward pass. In a
            multi-agent game, this number counts agents and is rounded to whole games.
        num_learners: The number of learners, which share each batch and average their gradients. See
            docs/clusters.md#learners.
        num_threads_per_learner: The CPU threads of each learner. `auto` is at most 4. If a run has the machine to
            itself and its updates are recorded on a CPU, `auto` divides all cores among the learners. Otherwise it
            divides only the cores that the runners leave free. See docs/performance.md#threads-and-runners.
        num_gpus_per_learner: Each learner's share of a GPU. Workers with fractional shares can use the same GPU. A
            share does not limit a worker's GPU memory.
        num_gpus_per_env_runner: Each runner's share of a GPU. It must be 0 with central inference.
        rollout_fragment_length: The steps of each environment that a runner collects before it sends them, as one
            fragment.
        weight_sync_steps: The steps of each environment between two refreshes of a runner's weights, rounded up to
            whole fragments.
        timeout_s: The seconds that a worker may stay silent, and that one call into an environment may take. A runner
            must make a fragment within this time. See docs/environments.md#an-environment-that-hangs.
        inference: With `local`, each runner has its own copy of the network. With `central`, one server beside each
            learner acts for all of its runners. See docs/clusters.md#central-inference.
        cpu_graphs: Whether a learner on a CPU records the loss and its gradient once, and then replays them as native
            code. A class of your own must opt in. See docs/performance.md#the-cpu-engine.
        cuda_graphs: Whether a learner on a GPU records its update once, and then replays it as a CUDA graph. A class of
            your own must opt in. See docs/extending.md#recording.
        max_restarts: How many times in a row a worker or the whole trial may die and be replaced before the run fails.
            See docs/faults.md#faults.
        fit_to_env: Whether rlpipe may adjust the number of copies, the fragments, the timeout, the replay ratio and the
            evaluations to a slow, heavy or batched simulator. A warning lists what it changed. See
            docs/environments.md#slow-and-heavy-simulators.
        address: The `HOST:PORT` of an existing Ray cluster's head. `auto` takes `RAY_ADDRESS`, or finds the cluster
            that this machine belongs to. `null` starts a private Ray on this machine.
        min_env_runners: Training starts once the learners, the evaluator and this many runners are ready. `null` is one
            for each learner on an existing cluster, and otherwise all of them.
        placement_timeout_s: The seconds to wait for a cluster to have enough resources for the workers, or for runners
            to join when a learner has none.
    """

    runtime: Literal["ray", "inline"]
    num_env_runners: Whole
    num_envs_per_env_runner: Count
    num_learners: Count
    num_threads_per_learner: Count
    num_gpus_per_learner: Fraction
    num_gpus_per_env_runner: Fraction
    rollout_fragment_length: Count
    weight_sync_steps: Count
    timeout_s: Positive
    inference: Literal["local", "central"] = "local"
    cpu_graphs: bool = True
    cuda_graphs: bool = True
    max_restarts: Whole = 3
    fit_to_env: bool = True
    address: str | None = None
    min_env_runners: Whole | None = None
    placement_timeout_s: Positive = 600

    @property
    def runners_to_start(self) -> int:
        """The number of env runners that must be ready before training begins."""
        if self.min_env_runners is not None:
            return self.min_env_runners
        return min(self.num_learners, self.num_env_runners) if self.address else self.num_env_runners

    @property
    def num_envs(self) -> int:
        return self.num_env_runners * self.num_envs_per_env_runner

    @property
    def runners_per_learner(self) -> int:
        return max(1, -(-self.num_env_runners // self.num_learners))

    @property
    def num_inference_servers(self) -> int:
        return self.num_learners if self.inference == "central" and self.runtime == "ray" else 0


class TransportConfig(Section):
    """How experience and weights are sent between runners and learners.

    Attributes:
        kind: `ray` sends them through Ray. `redis` sends them through a Redis server, which lets runners outside the
            cluster join. See docs/redis.md.
        url: The Redis server's URL. The run saves it without its password. See docs/redis.md#passwords-and-tls.
        name: The prefix of the run's keys in Redis. Runs that use one server at the same time need different names.
        max_message_bytes: The size of the largest message that a learner accepts from Redis. It drops a larger one.
    """

    kind: Literal["ray", "redis"]
    # The URL is stored here without its password. Only `Job.transport_url` includes the password.
    url: str | None = None
    name: str = "rlpipe"
    max_message_bytes: Count = 256_000_000


class LoggerConfig(Section):
    """Where metrics go besides the run's `metrics.jsonl`. See docs/wandb.md.

    Attributes:
        wandb: Whether to log to wandb.
        tensorboard: Whether to write TensorBoard files.
        project: The wandb project.
        entity: The wandb user or team. `null` leaves the choice to wandb.
        tags: The tags of the wandb run.
        mode: `auto` follows `WANDB_MODE`, then what `wandb offline` or `wandb disabled` has stored, and is otherwise
            online if there is a login and offline if not. `online` is refused without a login.
        name: The name of the wandb run. `null` is the name of the run's folder.
        group: The name of the wandb group, whose runs wandb averages. `null` builds it from the algorithm, the
            environment and a hash of all settings but the seed, as in `ApexDQN-CartPole-v1-3fa29c`. A sweep makes one
            group for each combination of settings.
        videos: Whether to record videos of the best policy for wandb.
    """

    wandb: bool
    tensorboard: bool
    project: str
    entity: str | None
    tags: list[str]
    mode: Literal["auto", "online", "offline", "disabled"]
    name: str | None = None
    group: str | None = None
    videos: bool = False


class StopConfig(Section):
    """When a run ends. The first limit that is reached ends it, and `null` turns a limit off.

    Attributes:
        env_steps: The env steps to collect. A run overshoots them by less than one fragment.
        updates: The updates to make. It is the budget of a run from `data.path`, which takes no env steps.
        time_s: The seconds of training, counted from the first env step.
        eval_return: The mean return in evaluations at which the task counts as solved. Further episodes must confirm
            it. See docs/scores.md#how-the-run-allows-for-noise.
    """

    env_steps: Count | None
    updates: Count | None = None
    time_s: Positive | None
    eval_return: float | None


class EvaluationConfig(Section):
    """How the policy is tested during a run, and how the best one is chosen.

    Attributes:
        every_env_steps: The env steps between two evaluations. `null` leaves only the evaluation that ends every run.
            The default is reduced for a short run. See docs/configuration.md#short-runs.
        usual_every_env_steps: The original default of `evaluation.every_env_steps`, which rlpipe stores here when it
            reduces that default for a short run. If the run is resumed with a larger budget, the interval grows back
            towards this value.
        episodes: The episodes in an evaluation.
        epsilon: The chance of a random action at each step of an evaluation.
        max_episode_steps: The steps after which an evaluation's episode is cut off.
        max_copies: The most episodes that are played at once. A copy that has finished is not stepped again, unless it
            is part of a batched simulator.
        stochastic: Whether to draw actions from the policy instead of taking the best one. A deterministic policy, as
            in Q-learning and DPG, stays greedy. The default is true for a policy that learns discrete actions from
            `data.path`, and if the run that `init_from` names had it on.
        metric: The metric by which the best policy is chosen: `return`, `success_rate` or `info/KEY`. See
            docs/scores.md#what-chooses-the-best-policy. Under `env=none` it is `held_out`.
        mode: Whether a higher or a lower `evaluation.metric` is better.
        opponent: Who plays the other side of a game in evaluations: a function as `module.name`, or the folder or URL
            of a run, whose best policy then plays. `null` is a random player. See docs/agents.md#scores-in-self-play.
        env: The keys of `env` that differ in evaluations, as in `+evaluation.env.kwargs.instance=test.txt`. The
            observations' shapes and the actions must stay the same.
    """

    every_env_steps: Count | None
    usual_every_env_steps: Count | None = None
    episodes: Count
    epsilon: Fraction
    max_episode_steps: Count
    max_copies: Count = 32
    stochastic: bool = False
    metric: Annotated[str, Field(pattern=r"^(return|success_rate|held_out|info/.+)$")] = "return"
    mode: Literal["max", "min"] = "max"
    opponent: Target | None = None
    env: dict[str, Any] = {}

    @property
    def opponent_is_run(self) -> bool:
        return "/" in (self.opponent or "")

    def env_like(self, training: EnvConfig) -> EnvConfig:
        """Return the training environment's config with the overrides in `evaluation.env` applied.

        The global state is turned off, because no actor reads it.
        """
        return training.changed({**self.env, "global_state": False}, "evaluation.env")


class CheckpointConfig(Section):
    """What a run saves, and how often. See docs/faults.md#saving.

    Attributes:
        every_s: The seconds between two saves of the state that a resume needs. Saves are more frequent early in a run,
            so that a killed run loses at most about a third of its work. `null` turns the periodic saves off.
        snapshot_every_env_steps: The run also keeps the policy at each multiple of this many env steps. `null` keeps
            none of these.
        replay: Whether the replay is saved too, so that a resumed run need not fill it again.
    """

    every_s: Positive | None
    snapshot_every_env_steps: Count | None
    replay: bool = True


class Experiment(Section):
    """All settings of a run.

    A setting can refer to an environment variable. The attribute then holds the variable's value, while the JSON form,
    which is what a run saves, holds only the reference.

    Attributes:
        seed: The seed from which networks, environments, exploration, sampling and evaluation each derive their own.
        run_dir: The folder that the run writes, or an `s3://` or `gs://` URL. `null` is
            `outputs/<date>/<time>-<algorithm>-<env>`. A folder that already holds a run is refused.
        work_dir: The folder in which the run was started. rlpipe sets it, so that relative paths and your own modules
            are found again later.
        init_from: The folder of an earlier run, whose best policy provides the initial weights. That run may have used
            another algorithm or another network. The new run loads each layer whose name and shapes match. See
            docs/fine_tuning.md.
        profile: Whether to log where the time goes, and to print that at the end. See docs/metrics.md#profile.
        callbacks: Your callbacks, each a mapping with a `_target_` and its arguments. See docs/callbacks.md.
        algorithm: `algorithm._target_` is the import path of the algorithm's class, and `algorithm=NAME` sets it. That
            class decides which other keys exist under `algorithm`.
    """

    _references: dict[tuple[str, ...], str] = PrivateAttr(default_factory=dict)

    seed: Whole
    run_dir: str
    work_dir: str
    init_from: str | None
    profile: bool = False
    callbacks: list[dict[str, Any]] = []
    algorithm: dict[str, Any]
    env: EnvConfig
    data: DataConfig = DataConfig()
    network: NetworkConfig
    fine_tuning: FineTuningConfig = FineTuningConfig()
    replay: ReplayConfig
    cluster: ClusterConfig
    transport: TransportConfig
    logger: LoggerConfig
    stop: StopConfig
    evaluation: EvaluationConfig
    checkpoint: CheckpointConfig

    @property
    def is_offline(self) -> bool:
        return self.data.path is not None

    @property
    def clock(self) -> str:
        """The unit in which the run counts its steps, as the key under `stop` that limits them."""
        return "updates" if self.is_offline else "env_steps"

    @property
    def budget(self) -> int | None:
        """The limit on the run's steps: updates in an offline run, and env steps otherwise."""
        return self.stop.updates if self.is_offline else self.stop.env_steps

    def referring(self, references: Mapping[Path, str]) -> Self:
        """Return a copy whose JSON form has references to environment variables in place of their values.

        `references` maps the path of a setting to the text to write for it.
        """
        copy = self.model_copy()
        copy._references = {tuple(map(str, path)): text for path, text in references.items()}
        return copy

    @model_serializer(mode="wrap", when_used="json")
    def _write_references(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return _with_references(serialize(self), self._references, ())

    def plain(self) -> dict[str, Any]:
        """Return the JSON form as a dict, except that numeric keys stay numbers instead of becoming strings."""
        return _with_keys(self.model_dump(mode="json"), self.model_dump())


def _with_references(value: Any, references: Mapping[tuple[str, ...], str], path: tuple[str, ...]) -> Any:
    if path in references:
        return references[path]
    if isinstance(value, dict):
        return {key: _with_references(item, references, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_references(item, references, (*path, str(index))) for index, item in enumerate(value)]
    return value


def _with_keys(dumped: Any, original: Any) -> Any:
    if isinstance(dumped, dict) and isinstance(original, dict):
        pairs = zip(dumped.items(), original.items(), strict=True)
        return {own if isinstance(own, int | float) else key: _with_keys(a, b) for (key, a), (own, b) in pairs}
    if isinstance(dumped, list) and isinstance(original, list | tuple):
        return [_with_keys(*pair) for pair in zip(dumped, original, strict=True)]
    return dumped
