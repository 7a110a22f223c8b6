"""The history of a population, as sweep.json holds it."""

from pydantic import BaseModel


class Takeover(BaseModel):
    """After a round, a member has taken another's weights and optimiser, and new settings."""

    env_steps: int
    source: str  # that member's name
    setting: dict[str, str]
    own_env_steps: int = 0  # how far it had trained the weights that it gave up, which is a little past the round's end


class Rounds(BaseModel):
    interval_env_steps: int
    until: int  # the env steps at which the current one ends
    perturbed: list[str]  # keys; members only inherit the others
    is_handing_over: bool = False  # the newest takeovers may not have reached the checkpoints
