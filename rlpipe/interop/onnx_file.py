"""A saved policy as one ONNX file."""

import contextlib
import importlib.util
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from rlpipe.interop.actor import Actor
from rlpipe.runtime.rebuild import Randomness, algorithm_from
from rlpipe.spec.errors import ConfigError, RunError, describe
from rlpipe.store.checkpoints import Checkpoint

_EXAMPLE_BATCH = 3  # with a batch of 1, torch would treat the batch size as a constant


def write_onnx(saved: Checkpoint, path: Path, stochastic: bool | None = None) -> None:
    if not all(map(importlib.util.find_spec, ["onnx", "onnxscript"])):
        raise ConfigError("an ONNX export needs rlpipe's `onnx` extra.\nRun: pip install onnx onnxscript onnxruntime")
    # onnxruntime has few bfloat16 kernels for the CPU.
    algorithm = algorithm_from(saved.config, saved.spec, saved.snapshot.counters, precision="float32")
    actor = Actor(algorithm, Randomness.of(saved.config).chosen(stochastic)).eval()
    actor.load(saved.snapshot.weights)
    parts, count, batch = actor.parts, _EXAMPLE_BATCH, {0: torch.export.Dim("batch")}
    obs = [torch.from_numpy(part.blank(count)).reshape(count, *part.source_shape) for part in parts]
    memory = {"state": torch.zeros(count, actor.state_size), "reward": torch.zeros(count)} if actor.state_size else {}
    shapes: Any = ([batch] * len(obs), *[batch] * len(memory))
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            # We trace first, in a separate step. The ONNX exporter would silently fix the batch size if tracing
            # required that, whereas `torch.export` raises an error.
            program = torch.export.export(actor, (obs, *memory.values()), dynamic_shapes=shapes)
            converted = torch.onnx.export(
                program,
                input_names=[*(part.name for part in parts), *memory],
                output_names=[
                    *([leaf.name for leaf in actor.leaves] or ["action"]),
                    *(["value"] if actor.has_value else []),
                    *(["next_state"] if memory else []),
                ],
                dynamic_shapes=shapes,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = describe(error.__cause__ or error).partition("\n")[0]
        raise RunError(
            f"torch could not export this policy: {cause}\n"
            "In a network of your own, write x.shape[0] for len(x), and do not branch on a tensor's value. --format "
            "rllib has neither limit."
        ) from error
    finally:
        logging.disable(logging.NOTSET)
    assert converted is not None
    if saved.spec.columns:
        converted.model.metadata_props["rlpipe_columns"] = saved.spec.columns.model_dump_json()
    converted.save(path, external_data=False)
