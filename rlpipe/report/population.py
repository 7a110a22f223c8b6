"""The settings that a population's member has had."""

import json
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rlpipe.store.lineage import Rounds, Takeover

History = dict[str, list[tuple[int, float]]]  # key -> the env steps from which each value held


def read_member(folder: Path) -> tuple[dict[str, Any], History]:
    """Its first settings, which tell it from the others as its last may not, and its history. Empty for other runs."""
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
