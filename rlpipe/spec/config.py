"""The typed schema of an experiment. Defaults live in conf/, meanings in docs/configuration.md."""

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
    sticky_actions: Fraction
    noop_max: Whole
    full_action_space: bool
    fire_on_reset: bool
    max_frames: Count
    frame_skip: Count
    frame_stack: Count


class EnvConfig(Section):
    kind: Literal["gym", "minatar", "atari", "pettingzoo"]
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
    # For observations that hold an `action_mask` which their space leaves out: the key whose value the space
    # describes, or "" if it describes all other keys. The check before a run sets it, and says "auto" while it looks.
    mask_beside: str | None = None
    factored_actions: bool = True
    threaded: bool = False
    image_stacks: bool = True
    float64: bool = False
    protocol: AtariProtocol | None = None
    policies: Literal["auto", "shared", "each"] | Annotated[dict[PolicyName, Patterns], Field(min_length=1)] = "auto"
    teams: Literal["auto"] | Annotated[list[Patterns], Field(min_length=1)] = "auto"
    max_agents: Count | None = None  # at once, for each policy, in a game that does not list its agents
    global_state: bool = False
    self_play: bool = False
    pool_size: Whole = 8
    pool_share: Fraction = 0.25

    @model_validator(mode="after")
    def _is_named(self) -> Self:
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
        if not (self.id or self.target or self.game):
            raise ValueError("name a game, such as env.game=breakout")
        return self

    @property
    def name(self) -> str:
        return self.id or self.target or f"{self.kind}/{self.game}"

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
    return _merged({**values, "id": None, "_target_": None} if is_another else values, changes)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}


class NetworkConfig(Section):
    encoder: Literal["auto", "mlp", "small_cnn", "nature_cnn", "impala_cnn"]
    conv_filters: list[tuple[Count, Count, Count]] | None
    halve_images: bool
    subtract_background: bool
    hidden: list[Count] | None
    head_hidden: list[Count]
    layer_norm: bool
    precision: Literal["float32", "bfloat16", "auto"]
    normalize: bool | list[str] = True  # or the names of the leaves to scale
    critic_only: list[str] = []  # keys of a Dict observation that no actor reads
    target: Target | None = Field(default=None, alias="_target_")
    kwargs: dict[str, Any] = {}


class ReplayConfig(ScheduledSection):
    _fixed: ClassVar[tuple[str, ...]] = ("alpha", "samples_per_insert")

    enabled: bool = True
    prioritized: bool
    capacity: Count
    learning_starts: Count
    samples_per_insert: Positive | None
    alpha: Fraction
    beta: Fraction
    compress_frames: bool = True
    device: Literal["auto", "cpu", "cuda"] = "auto"
    demonstrations: str | None = None
    demonstration_share: Annotated[Fraction, Field(lt=1)] = 0.25


class ClusterConfig(Section):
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
    kind: Literal["ray", "redis"]
    url: str | None = None  # without its password, which only `Job.transport_url` holds
    name: str = "rlpipe"  # sets runs apart on one server
    max_message_bytes: Count = 256_000_000


class LoggerConfig(Section):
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
    env_steps: Count | None
    time_s: Positive | None
    eval_return: float | None


class EvaluationConfig(Section):
    every_env_steps: Count | None
    episodes: Count
    epsilon: Fraction
    max_episode_steps: Count
    max_copies: Count = 32
    stochastic: bool = False
    metric: Annotated[str, Field(pattern=r"^(return|success_rate|info/.+)$")] = "return"  # what chooses `best`
    mode: Literal["max", "min"] = "max"
    opponent: Target | None = None  # a function's import path, or a run
    env: dict[str, Any] = {}  # what differs from the training environment

    @property
    def opponent_is_run(self) -> bool:
        return "/" in (self.opponent or "")

    def env_like(self, training: EnvConfig) -> EnvConfig:
        """No actor reads the global state, so an evaluation does without it."""
        return training.changed({**self.env, "global_state": False}, "evaluation.env")


class CheckpointConfig(Section):
    every_s: Positive | None
    snapshot_every_env_steps: Count | None
    replay: bool = True


class Experiment(Section):
    """Its attributes hold the values of environment variables. Its JSON form, which is saved, holds the references."""

    _references: dict[tuple[str, ...], str] = PrivateAttr(default_factory=dict)

    seed: Whole
    run_dir: str
    work_dir: str
    init_from: str | None
    profile: bool = False
    callbacks: list[dict[str, Any]] = []  # each a `_target_` and its arguments
    algorithm: dict[str, Any]  # checked by the class that its `_target_` names
    env: EnvConfig
    network: NetworkConfig
    replay: ReplayConfig
    cluster: ClusterConfig
    transport: TransportConfig
    logger: LoggerConfig
    stop: StopConfig
    evaluation: EvaluationConfig
    checkpoint: CheckpointConfig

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
