"""Exports a saved policy as a file that runs without rlpipe."""

from pathlib import Path

from rlpipe.interop.onnx_file import write_onnx
from rlpipe.runtime.policy import for_acting
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.objects import as_targets


def export_onnx(
    run_dir: str | Path,
    path: str | Path,
    checkpoint: str | int = "best",
    *,
    agent: str | None = None,
    network: type | None = None,
    algorithm: type | None = None,
    core: type | None = None,
    trust: bool | None = None,
    stochastic: bool | None = None,
) -> None:
    """Write a run's policy as `rlpipe export --format onnx` does. Its classes may come from a script or a notebook.

    Args:
        run_dir: The run's folder or URL.
        path: The file to write.
        checkpoint: "best", "latest", or the step of a snapshot.
        agent: If the run has several policies, the name of the one to export, or of an agent that it plays.
        network: The run's `Network` class, if it cannot be imported.
        algorithm: The run's algorithm class, if it cannot be imported.
        core: The class of the run's recurrent core, if it cannot be imported.
        trust: As for `load_policy`.
        stochastic: As for `Policy.act`. By default the file acts as the run's evaluations did.

    Raises:
        ConfigError: There is no such checkpoint, a class is missing, is not trusted or does not fit, or `path` cannot
            be written.
        RunError: torch cannot export the network.
    """
    saved = for_acting(run_dir, checkpoint, as_targets(network=network, algorithm=algorithm, core=core), trust)
    out = Path(path).expanduser()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_onnx(saved.for_agent(agent), out, stochastic)
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}.\nChoose another file.") from error
