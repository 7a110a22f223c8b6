"""The history of a population, as sweep.json holds it."""

from pydantic import BaseModel


class Takeover(BaseModel):
    """Records that a member took another member's weights and optimiser after a round, along with new settings."""

    env_steps: int
    source: str  # the name of the member that was copied
    setting: dict[str, str]
    own_env_steps: int = 0  # the member's env steps before the takeover, which are a little past the round's end


class Rounds(BaseModel):
    interval_env_steps: int
    until: int  # the env steps at which the current round ends
    perturbed: list[str]  # the keys that are perturbed at a takeover; the other keys are inherited unchanged
    is_handing_over: bool = False  # true until the weights for the newest takeovers have been copied
