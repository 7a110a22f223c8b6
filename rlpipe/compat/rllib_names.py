"""The private names of RLlib that we need to run an RLlib algorithm inside an rlpipe trial."""

from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms import algorithm
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.tune.trainable import trainable


def build_algorithm(config: Any, runner_options: Callable[[int], dict[str, Any]], logs: str) -> Any:
    """Build the RLlib algorithm. `runner_options(index)` gives the Ray options of each env runner, counted from 0."""

    class PlacedRunners(EnvRunnerGroup):
        """Places the runners itself. RLlib would put runner i in bundle i, which rlpipe's other workers occupy."""

        def _make_worker(self, *, worker_index: int, **kwargs: Any) -> Any:
            self._remote_args |= runner_options(worker_index - 1)
            return super()._make_worker(worker_index=worker_index, **kwargs)

    before = vars(algorithm)["EnvRunnerGroup"], vars(trainable)["DEFAULT_STORAGE_PATH"]
    _replace(PlacedRunners, logs)  # with the default storage path, RLlib leaves a folder in the user's home
    try:
        return config.build_algo()
    finally:
        _replace(*before)


def _replace(runners: type, storage: str) -> None:
    vars(algorithm)["EnvRunnerGroup"], vars(trainable)["DEFAULT_STORAGE_PATH"] = runners, storage


def local_learner(built: Any) -> Any:
    """RLlib's learner object. Its public state leaves out tuned values such as SAC's temperature."""
    return built.learner_group._learner
