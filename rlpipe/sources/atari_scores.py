"""Puts an Atari score in context: it compares the score with human play, and describes the evaluation protocol."""

import csv
from importlib import resources

from rlpipe.spec.env_config import AtariProtocol


def human_normalised(game: str, score: float) -> float | None:
    """The score on a scale where 0 is random play and 1 is a human tester, or None for a game outside the usual 57."""
    text = resources.files("rlpipe.sources").joinpath("atari_reference_scores.csv").read_text(encoding="utf-8")
    for row in csv.DictReader(line for line in text.splitlines() if not line.startswith("#")):
        if row["game"] == game:
            return (score - float(row["random"])) / (float(row["human"]) - float(row["random"]))
    return None


def protocol_name(protocol: AtariProtocol, epsilon: float) -> str:
    sticky = f"sticky actions {protocol.sticky_actions:g}" if protocol.sticky_actions else "no sticky actions"
    actions = "full" if protocol.full_action_space else "minimal"
    return (
        f"up to {protocol.noop_max} no-ops, {sticky}, {actions} action set, "
        f"{'FIRE on reset, ' if protocol.fire_on_reset else ''}frame skip {protocol.frame_skip}, "
        f"at most {protocol.max_frames:,} frames, unclipped rewards, epsilon {epsilon:g}"
    )
