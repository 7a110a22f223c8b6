"""Values that the user gives as `${oc.env:NAME}`. A plan holds the reference, and the value is read when it is sent."""

import re
from collections.abc import Mapping
from typing import Any

from rlpipe.spec.variables import REFERENCE, references_in, resolved, values_of

# The free-text settings, which keep their references. The other settings identify parts of the cluster, so they are
# resolved at once: `down` must find those parts even if the variables are no longer set.
KEPT_SETTINGS = ("env", "setup", "pip")
# These variables describe a machine, so they are not sent, and the job reads its own.
_OF_A_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|HOSTNAME|SHELL|PWD|TMPDIR|(LD_LIBRARY_|PYTHON)?PATH|VIRTUAL_ENV|CONDA_PREFIX"
    r"|CUDA_VISIBLE_DEVICES|RAY_(ADDRESS|AUTH_\w+)|(SLURM|XDG)_\w+"
)


def needed_by_the_job(config: Mapping[str, Any]) -> set[str]:
    """The names of the environment variables to send with the job.

    A variable that is unset here is left out. It has a default in the config, or composing would have failed.
    """
    texts = [text for path, text in references_in(config).items() if path[0] not in ("launch", "run_dir")]
    return {name for name in values_of(texts) if not _OF_A_MACHINE.fullmatch(name)}


def has_reference(text: str) -> bool:
    return bool(REFERENCE.search(text))


def without_references(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: without_references(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_references, value))
    return REFERENCE.sub("", value) if isinstance(value, str) else value


def expand(text: str) -> str:
    """Replace each `${oc.env:NAME}` in the text by its value. Raises ConfigError if a variable is not set."""
    value = resolved(text, path=("this launch",))
    return "" if value is None else str(value)
