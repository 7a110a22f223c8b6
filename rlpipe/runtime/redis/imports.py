"""Limits what a config that was fetched from Redis can make an outside actor import, call and read."""

from collections.abc import Sequence
from typing import Any

from rlpipe.spec.errors import ConfigError
from rlpipe.spec.targets import is_local, targets_in
from rlpipe.store.trust import Trust, admit

# Only the trial and the learners read these, so an actor needs neither their code nor their variables.
_UNUSED: dict[str, Any] = {"run_dir": "", "init_from": None, "callbacks": []}
_UNUSED_IN_SECTIONS: dict[str, dict[str, Any]] = {
    "logger": {"project": "", "entity": None, "name": None, "group": None, "tags": [], "mode": "disabled"},
    "evaluation": {"env": {}, "opponent": None},
    "replay": {"demonstrations": None},
    "cluster": {"address": None},
    "transport": {"url": None},
}


def for_actor(config: dict[str, Any], name: str, allowed: Sequence[str] = (), trust: Trust = None) -> dict[str, Any]:
    """Return the config that an actor uses for the run `name`, or raise ConfigError if it names untrusted code.

    `allowed` lists the installed modules that the config may name.
    """
    config = config | _UNUSED | {key: config[key] | blank for key, blank in _UNUSED_IN_SECTIONS.items()}
    config["transport"]["name"] = name
    for key, target in targets_in(config):
        if is_local(target):
            raise ConfigError(
                f"the run's {key} is {target}, which only the script or notebook that started the run has.\n"
                "Move it into a module that this machine has too, and start the run with that."
            )
    try:
        return admit(config | {"work_dir": ""}, None, trust, packages=allowed)
    except ConfigError as error:
        raise ConfigError(str(error).replace("or trust=True in Python", "or --allow MODULE for one module")) from error
