"""Readies the user's own classes and functions for the workers, and refuses those that cannot get there."""

from collections.abc import Mapping
from typing import Any

from rlpipe.spec.config import EnvConfig
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.targets import Given, holders_in, import_target, targets_in


def bring_along(values: dict[str, Any]) -> None:
    """Attach its object to each name in `__main__`, which is another module in a worker."""
    env = values.get("env")
    if isinstance(env, dict) and isinstance(env.get("wrappers"), list):
        env["wrappers"] = [{"_target_": entry} if _is_in_main(entry) else entry for entry in env["wrappers"]]
    evaluation = values.get("evaluation")
    if isinstance(evaluation, dict) and _is_in_main(name := evaluation.get("opponent", "")):
        evaluation["opponent"] = Given.of("evaluation.opponent", name, import_target("evaluation.opponent", name))
    for key, holder in holders_in(values):
        if _is_in_main(target := holder["_target_"]):
            holder["_target_"] = Given.of(key, target, import_target(key, target))


def _is_in_main(target: Any) -> bool:
    return type(target) is str and target.rpartition(".")[0] == "__main__"


def check_travels(values: Mapping[str, Any]) -> None:
    for _, target in targets_in(values):
        if isinstance(target, Given):
            target.pack()


def check_makes_copies(config: EnvConfig) -> None:
    """With `env=lambda: maze`, all of a runner's copies would step one environment, and train on nonsense."""
    if not isinstance(config.target, Given) or isinstance(config.target.load(), type):
        return
    from rlpipe.sources.faults import creating
    from rlpipe.sources.gym import single_maker
    from rlpipe.sources.restarts import Restarting
    from rlpipe.sources.zoo import Game, make_game

    def make(index: int) -> Game | Restarting:
        if config.is_game:
            return make_game(config, vector_index=index)
        return Restarting(lambda: single_maker(config)(vector_index=index), limit=0)

    with creating(config.name):
        first, second = make(0), make(1)
    first.close()
    if first.env.unwrapped is second.env.unwrapped:
        raise ConfigError(
            f"the factory {config.target} returns the same environment each time, and a run needs many.\n"
            "Make a new one inside it, as in env=lambda: Maze()."
        )
    second.close()
