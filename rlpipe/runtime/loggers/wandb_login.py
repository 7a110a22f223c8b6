"""Which wandb server a run on this machine would log to, and with what key."""

from dataclasses import dataclass, field

from rlpipe.compat.wandb_names import stored_key, stored_settings
from rlpipe.spec.errors import ConfigError


@dataclass(frozen=True)
class Login:
    key: str | None = field(repr=False)  # None with an identity token, which is a file on this machine
    base_url: str


def find_login() -> Login | None:
    """Look for a login where `wandb.init` does, without contacting a server or printing anything.

    Raises ConfigError if wandb would refuse the login or its settings.
    """
    import wandb

    try:
        settings = stored_settings()
        if settings.identity_token_file:
            return Login(None, settings.base_url)
        key = stored_key(settings)
    except (wandb.Error, ValueError) as error:
        raise ConfigError(
            f"wandb cannot use its login or settings: {' '.join(str(error).splitlines()[:3])}\n"
            "Check the WANDB_* variables, run wandb login --relogin, or use logger.mode=offline."
        ) from error
    return Login(key, settings.base_url) if key else None
