"""The settings that a population's member has had."""

import json
from pathlib import Path

from rlpipe.core.lineage import Rounds, Takeover

History = dict[str, list[tuple[int, float]]]  # key -> the env steps from which each value held


def read_history(folder: Path) -> History:
    """Empty for a run that is no member."""
    try:
        sweep = json.loads((folder.parent / "sweep.json").read_bytes())
        (member,) = (trial for trial in sweep["trials"] if trial["name"] == folder.name)
        takeovers = map(Takeover.model_validate, member["takeovers"])
        settings = [(0, member["setting"]), *((takeover.env_steps, takeover.setting) for takeover in takeovers)]
        keys = Rounds.model_validate(sweep["rounds"]).perturbed
        return {key.lstrip("+"): [(steps, float(setting[key])) for steps, setting in settings] for key in keys}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
