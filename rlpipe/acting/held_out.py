"""Evaluates a policy without an environment, on logged episodes that it was not trained on."""

from collections.abc import Generator

import numpy as np
import torch

from rlpipe.acting.evaluator import work_for
from rlpipe.algorithms.modules import make_module, set_weights
from rlpipe.algorithms.offline import Offline
from rlpipe.replay.views import Transitions, as_tensors
from rlpipe.sources.episodes import Episodes, Split
from rlpipe.spec.config import HELD_OUT
from rlpipe.spec.errors import DivergedError
from rlpipe.spec.reports import Evaluation, EvaluationRequest

_MOST_STEPS, _MOST_BYTES = 4096, 2**23  # of one batch


class HeldOutEvaluator:
    """Has the interface of an `Evaluator`, but reports the algorithm's `merit` in place of each episode's return."""

    def __init__(self, algorithm: Offline, split: Split) -> None:
        self._algorithm, self._module = algorithm, make_module(algorithm).requires_grad_(False).eval()
        self._choosing, self._scoring = map(split.episodes.select, (split.choosing, split.scoring))
        self._batch_size = min(
            _MOST_STEPS, max(32, _MOST_BYTES // sum(p.blank(1).nbytes for p in algorithm.spec.parts))
        )
        self._steps: Generator[None, None, Evaluation] | None = None

    def start(self, request: EvaluationRequest) -> None:
        counters = request.snapshot.counters
        set_weights(self._module, request.snapshot.weights)
        self._algorithm.run_clock.set(counters.kept_steps, counters.updates)
        self._steps = self._evaluate(self._scoring if request.is_for_score else self._choosing, counters.steps)

    def advance(self, seconds: float) -> Evaluation | None:
        assert self._steps is not None
        return work_for(seconds, self._steps)

    def close(self) -> None:
        """Do nothing, since there is no environment to close."""

    def _evaluate(self, episodes: Episodes, step: int) -> Generator[None, None, Evaluation]:
        count, reward = len(episodes.reward), self._algorithm.learning_reward(episodes.reward)
        discount, merits = np.float32(self._algorithm.settings.gamma) * ~episodes.ends, np.empty(count)
        for steps in np.array_split(np.random.default_rng(0).permutation(count), -(-count // self._batch_size)):
            rows = episodes.rows[steps]
            obs, next_obs = (as_tensors({name: x[at] for name, x in episodes.obs.items()}) for at in (rows, rows + 1))
            action, rewards, discounts = (torch.from_numpy(x[steps]) for x in (episodes.action, reward, discount))
            batch = Transitions(obs, action, rewards, discounts, next_obs)
            with torch.no_grad():
                merits[steps] = self._algorithm.merit(self._module, batch).numpy()
            yield
        if not np.isfinite(merits).all():
            raise DivergedError("the merit of the held-out steps is NaN or infinite.\nTry a lower algorithm.lr.")
        values = by_episode(merits, episodes).tolist()
        return Evaluation(values, episodes.lengths.tolist(), step, by_episode={HELD_OUT: values})


def by_episode(merits: np.ndarray, episodes: Episodes) -> np.ndarray:  # [S] -> [E]
    """A value for each episode. Their mean is the mean merit of all steps, and their spread gives its standard error.

    Each episode's own mean would not do, since that gives a short episode's steps more weight than a long one's.
    """
    return np.asarray(
        merits.mean() + np.add.reduceat(merits - merits.mean(), episodes.starts) / episodes.lengths.mean()
    )
