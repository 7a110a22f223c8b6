"""The `env` section of an experiment's schema."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rlpipe.spec.section import Count, Fraction, Section, Target, Whole, parse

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
        """Whether the environment has several agents."""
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
