"""`python -m rlpipe.launch.with_wandb COMMAND...` puts this machine's wandb login into a command's variables.

Docker can pass those on to a container, which sees none of the files that `wandb login` wrote.
"""

import os
import sys

from rlpipe.runtime.loggers.wandb_login import find_login
from rlpipe.spec.errors import ConfigError


def main(command: list[str]) -> None:
    try:
        if not command:
            raise ConfigError("there is no command to run.\nAdd one, such as: docker compose up")
        if not ((login := find_login()) and login.key):
            raise ConfigError("this machine has no wandb API key.\nRun wandb login.")
        os.execvpe(command[0], command, os.environ | {"WANDB_API_KEY": login.key, "WANDB_BASE_URL": login.base_url})
    except ConfigError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        print(f"error: cannot run {command[0]}: {error.strerror}.\nCheck that it is on the PATH.", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
