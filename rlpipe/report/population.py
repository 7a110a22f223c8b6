"""Reads how the settings of a population's member changed during training."""

import json
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rlpipe.store.lineage import Rounds, Takeover

History = dict[str, list[tuple[int, float]]]  # key -> (env step, the value from that step on)


def read_member(folder: Path) -> tuple[dict[str, Any], History]:
    """Return the member's first settings and its history. Both are empty if the run is not in a population.

    The report names a member by its first settings, because two members may end with the same ones.
    """
    try:
        sweep = json.loads((folder.parent / "sweep.json").read_bytes())
        (member,) = (trial for trial in sweep["trials"] if trial["name"] == folder.name)
        takeovers = map(Takeover.model_validate, member["takeovers"])
        settings = [(0, member["setting"]), *((takeover.env_steps, takeover.setting) for takeover in takeovers)]
        keys = Rounds.model_validate(sweep["rounds"]).perturbed
        return (
            {key.lstrip("+"): _value_of(text) for key, text in member["setting"].items()},
            {key.lstrip("+"): [(steps, float(setting[key])) for steps, setting in settings] for key in keys},
        )
    except (OSError, ValueError, KeyError, TypeError):
        return {}, {}


def _value_of(text: str) -> Any:
    values: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    return values["value"]
