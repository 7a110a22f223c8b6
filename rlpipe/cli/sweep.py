"""`rlpipe -m`: a sweep, from overrides to a ranking."""

from collections.abc import Sequence

from rlpipe.cli.sweep_grammar import read


def expand(overrides: Sequence[str], config_dir: str | None = None) -> list[list[str]]:
    """The plain overrides of each trial of a grid, or of a few that stand for a search."""
    sweep = read(overrides, config_dir)
    return [sweep.overrides_at(point) for point in sweep.points()]
