"""A saved policy, to act with or to score."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.acting.evaluator import Evaluator
from rlpipe.algorithms.base import BaseAlgorithm, make_algorithm
from rlpipe.algorithms.modules import set_weights
from rlpipe.core.config import EnvConfig, EvaluationConfig, NetworkConfig, parse
from rlpipe.core.errors import ConfigError
from rlpipe.core.fragment import Arrays
from rlpipe.core.job import Stream, allow_imports_from, derive_seed
from rlpipe.core.reports import Evaluation
from rlpipe.runs.checkpoints import Checkpoint, load_checkpoint


class Policy:
    """Acts greedily in one environment. `load_policy` makes one."""

    def __init__(self, algorithm: BaseAlgorithm, weights: Arrays) -> None:
        self._spec = algorithm.spec
        self._agent = Agent(algorithm, num_envs=1)
        set_weights(self._agent.module, weights)
        self.reset()

    def reset(self) -> None:
        """Call it at the start of each episode."""
        self.last_value: float | None = None  # the value estimate at the last `act`, in units of reward
        self._last_action: np.ndarray | None = None
        self._agent.forget(np.ones(1, bool))

    def act(self, observation: Any, reward: float = 0.0) -> Any:
        """The action for one observation, both in the environment's own types. `reward` is the previous step's."""
        self._check(observation)
        if self._last_action is not None:
            self._agent.observe(self._last_action, np.array([reward], np.float32))
        # Copies, since torch refuses read-only and flipped arrays.
        decision = self._agent.decide({name: part.copy() for name, part in self._spec.encode(observation).items()})
        self._last_action, self.last_value = decision.action, float(decision.value[0])
        action = self._spec.actions.decode(decision.action)[0]
        return action if self._spec.actions.shape else action.item()

    def _check(self, observation: Any) -> None:
        for part in self._spec.parts:
            try:
                shape: Any = np.shape(part.select(observation))
            except (KeyError, IndexError, TypeError, ValueError):
                shape = "nothing that fits"
            if shape != part.source_shape:
                raise ValueError(f"this policy takes {part.name} of shape {part.source_shape}, and got {shape}")


def load_policy(run_dir: str | Path, checkpoint: str | int = "best") -> Policy:
    """Load "best" (the highest evaluation; a tie goes to the newer), "latest", or the snapshot of a step."""
    saved = load_checkpoint(run_dir, checkpoint)
    return Policy(_algorithm(saved), saved.snapshot.weights)


def score(saved: Checkpoint, episodes: int | None, seed: int) -> Evaluation:
    """Play episodes that neither training nor its evaluations have seen."""
    settings = saved.config["evaluation"] | ({"episodes": episodes} if episodes else {})
    env = parse(EnvConfig, saved.config["env"], "env")
    evaluator = Evaluator(_algorithm(saved), env, parse(EvaluationConfig, settings, "evaluation"))
    try:
        if evaluator.spec != saved.spec:
            raise ConfigError(f"the spaces of {env.name} are not those that the policy was trained on.")
        evaluator.start(saved.snapshot.weights, derive_seed(seed, Stream.SCORING))
        evaluation = evaluator.advance(math.inf)
    finally:
        evaluator.close()
    assert evaluation is not None
    return evaluation


def _algorithm(saved: Checkpoint) -> BaseAlgorithm:
    # The user's modules are looked for here first, then where the run was started.
    allow_imports_from(str(Path.cwd()), saved.config["work_dir"])
    network = parse(NetworkConfig, saved.config["network"], "network")
    return make_algorithm(saved.config["algorithm"], saved.spec, network)
