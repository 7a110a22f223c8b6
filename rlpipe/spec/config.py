"""The typed schema of an experiment. Defaults live in conf/. `make docs` puts both into docs/settings.md."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, WrapValidator, model_serializer, model_validator

from rlpipe.spec.section import ScheduledSection
from rlpipe.spec.section import Section as Section
from rlpipe.spec.section import parse as parse
from rlpipe.spec.targets import Given
from rlpipe.spec.variables import Path


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


BUDGETS = "stop.env_steps", "stop.updates"
HELD_OUT = "held_out"  # the `evaluation.metric` of a run without an environment

Count = Annotated[int, Field(ge=1), BeforeValidator(_not_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_bool)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_bool)]
Target = Annotated[str, WrapValidator(lambda value, check: value if isinstance(value, Given) else check(value))]
PolicyName = Annotated[str, Field(pattern=r"^[\w-]+$")]
Patterns = Annotated[
    list[str], BeforeValidator(lambda x: list(map(str, x if isinstance(x, list) else [x]))), Field(min_length=1)
]


class AtariProtocol(Section):
    """How `env=atari` plays a game.

    Attributes:
        sticky_actions: The chance that a frame repeats the previous action instead of the chosen one.
        noop_max: An episode starts with a random number of no-op actions, up to this many.
        full_action_space: True offers all 18 actions, and false only the game's minimal set.
        fire_on_reset: Whether to press FIRE at the start of an episode, in games that have that action.
        max_frames: The most frames in an episode. It is a time limit, so values bootstrap across it.
        frame_skip: The frames for which each action is repeated. The agent sees the maximum of the last two.
        frame_stack: The number of recent frames in an observation.
    """

    sticky_actions: Fraction
    noop_max: Whole
    full_action_space: bool
    fire_on_reset: bool
    max_frames: Count
    frame_skip: Count
    frame_stack: Count


class EnvConfig(Section):
    """The environment that a run trains in, and how its spaces are read.

    Attributes:
        kind: The family of the environment. Choosing `env=NAME` sets it. `none` is for a run that has only a dataset.
        id: A Gymnasium or PettingZoo id, or `module:Id` for a module in the working directory that registers the id. A
            name given to Ray's `register_env` works too.
        _target_: The import path of a class or function that makes the environment, in place of `env.id`. See
            docs/extending.md#an-environment.
        game: The game of `env=atari` or `env=minatar`, such as `space_invaders`.
        kwargs: Arguments for the environment's constructor, as in `+env.kwargs.size=5`.
        wrappers: Wrappers to put around the environment. Each is an import path, or a mapping with a `_target_` and its
            arguments. `env=atari` takes none. See docs/extending.md#an-environment.
        reset_options: The `options` that every `reset` gets, as in `+env.reset_options.rounds=5`. `env=atari` takes
            none.
        max_copies: The most copies of the environment that may be open at once in the whole run. `null` is no limit.
            `auto` is 1 if two copies disturb each other, and otherwise no limit. See docs/environments.md#copies.
        max_restarts: How many times in a row one training copy may raise an exception and be rebuilt before the run
            fails. See docs/faults.md#faults.
        info_keys: Numbers in `info` to log, each averaged over the steps that have it, as in `env.info_keys=[lives]`.
        final_info_keys: Numbers in `info` to read at each episode's end and to log, as in
            `env.final_info_keys=[total_profit]`. A key cannot also be in `env.info_keys`.
        action_mask: Where the mask of allowed actions comes from. `auto` takes a Dict observation's `action_mask` if it
            has one, `info` takes `info["action_mask"]`, `method` calls `env.action_masks()`, and `null` uses no mask.
            See docs/environments.md#action-masks.
        mask_beside: rlpipe sets this itself when observations hold an `action_mask` that their space leaves out. It is
            the key whose value the space describes, or empty if the space describes all other keys. It is `auto` while
            the check before a run looks for such a mask.
        factored_actions: For an action that has several discrete entries, true gives the network outputs for each
            entry, and false gives it one for each combination. `auto` is true if the algorithm supports it. See
            docs/environments.md#actions.
        action_bounds: `[[LOW,...],[HIGH,...]]`, which the policy takes for the bounds of a Box of actions. `auto` is
            the environment's own, unless `init_from` names a policy that got its bounds from logs. See
            docs/fine_tuning.md#the-actions-bounds.
        threaded: Whether each copy steps on a thread of its own. `auto` is true if a step takes over 20 ms and mostly
            waits. Set it to false if the copies share state that threads would spoil.
        image_stacks: Whether a Box with four axes is read as a stack of images. `auto` is true, except for RLlib's
            baselines.
        float64: Whether observations of a wider type than float32 stay float64 until they are centred. `auto` is true
            if the check before the run sees a value beyond 10,000, except for RLlib's baselines.
        policies: Which agents of a game share a policy. `auto` makes one policy for each pair of observation and action
            spaces, `shared` one for all agents, and `each` one for each agent. A mapping gives each policy's name and
            the patterns of its agents. See docs/agents.md#policies.
        teams: The teams of a game, each as a list of patterns of agents' names. `auto` finds them by random play. See
            docs/agents.md#teams-and-scores.
        max_agents: The most agents that each policy plays at once, in a game that has no `possible_agents`. `null` is
            twice the most that random play shows.
        global_state: Whether the critic also reads a game's `state()`. `auto` is true for PPO, A2C and IMPALA if the
            state has up to 4,096 numbers. See docs/agents.md#the-global-state.
        self_play: Whether two players who share a policy also train against its earlier versions. `auto` is true if
            their returns are opposed in random games. See docs/agents.md#self-play.
        pool_size: The most earlier policies that are kept as opponents. With 0, self-play has only games of the policy
            against itself.
        pool_share: The share of self-play's training games in which an earlier policy takes one seat. That seat's steps
            are not trained on.
    """

    kind: Literal["gym", "minatar", "atari", "pettingzoo", "none"]
    id: str | None = None
    target: Target | None = Field(default=None, alias="_target_")
    game: str | None = None
    kwargs: dict[str, Any] = {}
    wrappers: list[str | dict[str, Any]] = []
    reset_options: dict[str, Any] = {}
    max_copies: Count | None = None
    max_restarts: Whole = 10
    info_keys: list[str] = []
    final_info_keys: list[str] = []
    action_mask: Literal["auto", "info", "method"] | None = "auto"
    mask_beside: str | None = None
    factored_actions: bool = True
    action_bounds: tuple[list[float], list[float]] | None = None
    threaded: bool = False
    image_stacks: bool = True
    float64: bool = False
    protocol: AtariProtocol | None = None
    policies: Literal["auto", "shared", "each"] | Annotated[dict[PolicyName, Patterns], Field(min_length=1)] = "auto"
    teams: Literal["auto"] | Annotated[list[Patterns], Field(min_length=1)] = "auto"
    max_agents: Count | None = None
    global_state: bool = False
    self_play: bool = False
    pool_size: Whole = 8
    pool_share: Fraction = 0.25

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if self.is_none and (self.id or self.target or self.game or self.wrappers):
            raise ValueError("env=none stands for no environment; to name one, use env=gym")
        if self.kind == "gym" and not (self.id or self.target):
            raise ValueError("env=gym needs an id, such as env.id=Acrobot-v1")
        if self.is_game and not (self.id or self.target):
            raise ValueError("env=pettingzoo needs an id, such as env.id=classic/connect_four_v3")
        if self.is_game and self.action_mask == "method":
            raise ValueError("a PettingZoo agent's mask is in its observation or its info; use env.action_mask=auto")
        if self.self_play and not self.is_game:
            raise ValueError("env.self_play is for games of two players; use env=pettingzoo")
        if not self.is_game and (self.policies not in ("auto", "shared") or self.teams != "auto" or self.global_state):
            raise ValueError("env.policies, env.teams and env.global_state are for several agents; use env=pettingzoo")
        if self.kind == "atari" and self.reset_options:
            raise ValueError("Atari games take no env.reset_options; see env.protocol")
        if self.action_bounds and (self.is_game or len(self.action_bounds[0]) != len(self.action_bounds[1])):
            raise ValueError("env.action_bounds needs one agent, and as many lower bounds as upper ones")
        if self.id and self.target:
            raise ValueError("give env.id or env._target_, not both")
        if self.kind == "atari" and self.wrappers:
            raise ValueError("env=atari takes no wrappers; for those, use env=gym env.id=ALE/Pong-v5")
        if self.kind == "atari" and self.id:
            raise ValueError("env=atari takes a game, such as env.game=pong; for env.id, use env=gym")
        if self.kind == "atari" and not self.protocol:
            raise ValueError("an Atari environment needs env.protocol; start from env=atari")
        if self.kind == "atari" and self.action_mask in ("info", "method"):
            raise ValueError("Atari games have no action masks; leave env.action_mask at auto")
        if not (self.id or self.target or self.game or self.is_none):
            raise ValueError("name a game, such as env.game=breakout")
        return self

    @property
    def name(self) -> str:
        return "env=none" if self.is_none else self.id or self.target or f"{self.kind}/{self.game}"

    @property
    def is_none(self) -> bool:
        return self.kind == "none"

    @property
    def is_game(self) -> bool:
        """Of several agents."""
        return self.kind == "pettingzoo"

    @property
    def has_rivals(self) -> bool:
        """Whether the interests of its agents differ."""
        return self.self_play or (self.teams != "auto" and len(self.teams) > 1)

    def changed(self, changes: Mapping[str, Any], prefix: str) -> "EnvConfig":
        values = {field.alias or name: getattr(self, name) for name, field in EnvConfig.model_fields.items()}
        values["protocol"] = self.protocol and self.protocol.model_dump()
        return parse(EnvConfig, changed_env(values, changes), prefix)


def changed_env(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's settings with other values for some keys. Mappings keep the entries that are not given."""
    is_another = changes.keys() & {"id", "_target_", "game"}
    if is_another and values.get("kind") == "none":
        values = {**values, "kind": "gym"}
    return _merged({**values, "id": None, "_target_": None} if is_another else values, changes)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}


class DataConfig(Section):
    """The logs that `algorithm=bc` and `algorithm=iql` learn from. See docs/from_logs.md.

    Attributes:
        path: A Minari dataset, such as `rlpipe import` writes: its folder, or the id of one that is on this machine.
            The run then takes no env steps, and an environment only evaluates it. Its schedules, its curves and all
            keys that end in `_env_steps` count updates.
        held_out: Under `env=none`, the share of the episodes that is not trained on. It is at least four episodes,
            and otherwise at most about 100,000 steps. Half of them choose the best policy, and half score it.
    """

    path: str | None = None
    held_out: Annotated[Positive, Field(le=0.5)] = 0.1


class NetworkConfig(Section):
    """The network that reads the observations.

    Attributes:
        encoder: The built-in encoder. `auto` is `small_cnn` for images and `mlp` for everything else, except that
            boards and grids of objects get layers that suit them. See docs/configuration.md#network.
        conv_filters: Convolutions to use in place of the encoder's own, as `[[filters, kernel, stride], ...]`.
        pooled_filters: One more convolution of each image, as `[filters, kernel, stride]`. Each filter's strongest
            response anywhere in the image joins the features. See docs/configuration.md#pooled-filters.
        halve_images: Whether to average each 2x2 square of pixels first, which quarters the work of the first
            convolution. Where a side is odd, a few pixels may differ by 1 between a GPU and a CPU.
        subtract_background: Whether to subtract each pixel's median, which is taken from the first batch and saved with
            the policy. It suits a fixed camera.
        hidden: The widths of the dense layers. `null` is `[128, 128]` without images, and otherwise one layer that
            suits the convolutions.
        head_hidden: The widths of the hidden layers in a Q-learning head, or in each of its two streams if it is
            dueling. RLlib's baselines use it for their heads too.
        layer_norm: Whether LayerNorm follows each dense layer.
        precision: The number type in which the encoder computes. `auto` is `bfloat16` where the hardware supports it.
        normalize: Whether inputs are standardised by statistics of the run's data, and not scaled by their declared
            bounds. A list, such as `[obs/position]`, limits this to those parts of the observation. `auto` is true,
            except for RLlib's baselines. See docs/environments.md#scales.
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
    normalize: bool | list[str] = True
    critic_only: list[str] = []
    freeze: list[str] = []
    target: Target | None = Field(default=None, alias="_target_")
    kwargs: dict[str, Any] = {}


class FineTuningConfig(Section):
    """How soon a policy that `init_from` has given may change. See docs/fine_tuning.md.

    Attributes:
        hold_steps: Until so many env steps, only the critics learn. `auto` is the replay's warm-up and then 2,500
            updates, or 20 rounds of an on-policy algorithm, but at most a quarter of the budget. It is 0 unless a whole
            policy was taken over.
        ramp_steps: Over so many further env steps, the policy's steps grow from nothing to their full size. `auto` is
            twice the time that the critics had to themselves.
    """

    hold_steps: Whole = 0
    ramp_steps: Whole = 0


class ReplayConfig(ScheduledSection):
    """The store of past steps from which off-policy algorithms draw their batches.

    Attributes:
        enabled: Whether the run has a replay. On-policy algorithms turn it off themselves, by choosing `replay=none`.
        prioritized: True draws steps by the size of their errors. False draws them uniformly, and ignores
            `replay.alpha` and `replay.beta`.
        capacity: The most env steps that are stored, over all learners. Each episode's last observation takes the room
            of one more. `auto` is 200,000, or 256 for each environment if that is more, cut to what fits a quarter of
            the memory.
        learning_starts: The env steps to collect before the first update. The default shrinks to fit a short run. See
            docs/configuration.md#short-runs.
        samples_per_insert: The steps that are trained on for each env step after `replay.learning_starts`, not counting
            burn-in. The faster of the learner and the runners waits to keep this ratio. `null` lets both run freely.
        max_samples_per_insert: If set, the learner also trains whenever it would wait for the runners, up to this
            ratio. See docs/environments.md#slow-and-heavy-simulators.
        alpha: The exponent of the priorities. With 0, all steps are equally likely to be drawn.
        beta: The exponent of the importance weights. With 1, they correct in full for drawing by priority.
        compress_frames: Whether Atari frames are stored under LZ4. The check before a run expects 40% of a frame's
            7,056 bytes to remain, and `rlpipe plan` measures it. An lz4 package that hides its C functions leaves the
            frames uncompressed.
        device: Where observations are stored. `cuda` keeps them uncompressed on the learner's GPU, and `auto` does so
            if they fit half of its free memory. A saved replay opens on either device. See
            docs/performance.md#on-a-gpu.
        demonstrations: A Minari dataset to learn from as well: its folder, or the id of one that is on this machine.
            Nothing is downloaded. See docs/demonstrations.md.
        demonstration_share: The chance that an item of a batch comes from the demonstrations.
        hindsight: Whether most replayed steps get a goal that the agent achieved later in their episode. `auto` is true
            where observations have `achieved_goal` and `desired_goal`, the environment has `compute_reward`, and the
            algorithm replays transitions. See docs/hindsight.md.
    """

    _fixed: ClassVar[tuple[str, ...]] = ("alpha", "samples_per_insert")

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


class ClusterConfig(Section):
    """The processes of a run, and the hardware that they use. Env runners play the environment, and learners train.

    Attributes:
        runtime: `ray` gives each worker a process. `inline` runs everything in one process, where a seed repeats a run
            on a CPU.
        num_env_runners: The number of env runners. `auto` is half the cores, at most 4 for each learner. If the runners
            would keep the learner waiting, it is twice that, with half the copies in each: see
            docs/performance.md#threads-and-runners. More runners than cores get a warning, and more than 16 workers
            for each core are refused. It can be 0 only with Redis. A run from `data.path` has none.
        num_envs_per_env_runner: The copies of the environment in each runner, which share one forward pass. In a game
            it counts agents, and is rounded to whole games.
        num_learners: The number of learners, which share each batch and average their gradients. See
            docs/clusters.md#learners.
        num_threads_per_learner: The CPU threads of each learner. `auto` is at most 4. It counts all cores for a lone
            run whose updates are recorded on a CPU, and otherwise those that the runners leave. See
            docs/performance.md#threads-and-runners.
        num_gpus_per_learner: Each learner's share of a GPU. Fractions share a device, and put no limit on its memory.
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
        placement_timeout_s: The seconds to wait for a cluster's nodes to hold the workers, or for runners to come when
            a learner has none.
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
        """How many must be ready before training begins."""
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
    """How experience and weights travel between runners and learners.

    Attributes:
        kind: `ray` sends them through Ray. `redis` sends them through a Redis server, which lets runners outside the
            cluster join. See docs/redis.md.
        url: The Redis server's URL. The run saves it without its password. See docs/redis.md#passwords-and-tls.
        name: The prefix of the run's keys in Redis. Runs that use one server at the same time need different names.
        max_message_bytes: The size of the largest message that a learner accepts from Redis. It drops a larger one.
    """

    kind: Literal["ray", "redis"]
    url: str | None = None  # without its password, which only `Job.transport_url` holds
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
        group: The name of the runs that wandb averages. `null` joins the algorithm, the environment and a hash of all
            settings but the seed, as in `ApexDQN-CartPole-v1-3fa29c`. A sweep makes one group for each setting.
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
            The default shrinks to fit a short run. See docs/configuration.md#short-runs.
        usual_every_env_steps: rlpipe sets this itself when it shortens `evaluation.every_env_steps` to fit the budget.
            It is the default that was replaced, towards which a resume with a larger budget returns.
        episodes: The episodes in an evaluation.
        epsilon: The chance of a random action at each step of an evaluation.
        max_episode_steps: The steps after which an evaluation's episode is cut off.
        max_copies: The most episodes that are played at once. A copy that has finished is not stepped again, unless it
            is part of a batched simulator.
        stochastic: Whether to draw actions from the policy instead of taking the best one. A deterministic policy, as
            in Q-learning and DPG, stays greedy.
        metric: What chooses the best policy: `return`, `success_rate` or `info/KEY`. See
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
        """No actor reads the global state, so an evaluation does without it."""
        return training.changed({**self.env, "global_state": False}, "evaluation.env")


class CheckpointConfig(Section):
    """What a run saves, and how often. See docs/faults.md#saving.

    Attributes:
        every_s: The seconds between two saves of the state that a resume needs. A young run saves more often, so that a
            kill costs at most a third of its work. `null` turns the periodic saves off.
        snapshot_every_env_steps: The run also keeps the policy at each multiple of this many env steps. `null` keeps
            none of these.
        replay: Whether the replay is saved too, so that a resumed run need not fill it again.
    """

    every_s: Positive | None
    snapshot_every_env_steps: Count | None
    replay: bool = True


class Experiment(Section):
    """All settings of a run.

    Its attributes hold the values of environment variables. Its JSON form, which is saved, holds the references.

    Attributes:
        seed: The seed from which networks, environments, exploration, sampling and evaluation each derive their own.
        run_dir: The folder that the run writes, or an `s3://` or `gs://` URL. `null` is
            `outputs/<date>/<time>-<algorithm>-<env>`. A folder that already holds a run is refused.
        work_dir: The folder in which the run was started. rlpipe sets it, so that relative paths and your own modules
            are found again later.
        init_from: The folder of an earlier run, whose best policy gives the first weights. It may have another
            algorithm or another network, and the run takes what fits. See docs/fine_tuning.md.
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
        """What the run counts as its steps, by that limit's key under `stop`."""
        return "updates" if self.is_offline else "env_steps"

    @property
    def budget(self) -> int | None:
        """In those steps."""
        return self.stop.updates if self.is_offline else self.stop.env_steps

    def referring(self, references: Mapping[Path, str]) -> Self:
        """A copy whose JSON form has these texts in the place of the values that they gave."""
        copy = self.model_copy()
        copy._references = {tuple(map(str, path)): text for path, text in references.items()}
        return copy

    @model_serializer(mode="wrap", when_used="json")
    def _write_references(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return _with_references(serialize(self), self._references, ())

    def plain(self) -> dict[str, Any]:
        """As JSON would hold it, but a key that is a number stays one."""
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
