"""The interface of callbacks, through which a run calls the user's own code during training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from rlpipe.spec.reports import Evaluation


class Run(Protocol):
    """A live run, as its callbacks see and steer it."""

    @property
    def env_steps(self) -> int:
        """The env steps so far, those before a resume included. A run from a dataset gives its updates here."""

    @property
    def run_dir(self) -> Path:
        """The run's folder on this machine."""

    def log(self, values: Mapping[str, float]) -> None:
        """Add metrics of your own. Each stays in every row until it is logged again, across a resume too.

        Args:
            values: Numbers by name. They appear under these names in metrics.jsonl, wandb and TensorBoard.

        Raises:
            TypeError: A value is not a number.
            ValueError: A name is that of a built-in metric.
        """

    def stop(self) -> None:
        """Finish the run once the callbacks have returned, with a checkpoint and a last evaluation."""

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Call a method of every training copy of the environment. Evaluation's copies are left as they are.

        This returns at once, and the call is sent to the runners with the next weights. A copy that is built later,
        such as after a fault or a resume, first gets all of the run's earlier calls, in order.

        Args:
            method: The name of a method of the environment, or of one of its wrappers.
            *args: Numbers, text, arrays, or containers of those.
            **kwargs: Values of the same types.

        Raises:
            TypeError: An argument cannot be saved without a pickle.
        """


class Callback:
    """The base class of callbacks. Override the methods that you need, and the trial calls them in its own process.

    An exception in a callback fails the run, after a checkpoint.
    """

    def on_report(self, run: Run, metrics: dict[str, float | None]) -> None:
        """Called about every two seconds, and at the end.

        Args:
            run: The live run.
            metrics: A copy of the row that will be written to metrics.jsonl. A metric with no value yet is None.
        """

    def on_evaluation(self, run: Run, evaluation: Evaluation) -> None:
        """Called after each evaluation, including the last one.

        Args:
            run: The live run.
            evaluation: The episodes that the policy played.
        """

    def state_dict(self) -> dict[str, Any]:
        """Called at each checkpoint, and at the end.

        Returns:
            What a resumed run should get back: numbers, text, arrays, tensors, or containers of those.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before a resumed run starts, and on the caller's own object once a run on Ray has ended.

        Args:
            state: What `state_dict` last returned.
        """
