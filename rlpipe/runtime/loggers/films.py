"""Plays one episode of a saved policy, and renders it frame by frame."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlpipe.acting.driver import Observer
from rlpipe.acting.players import Seating
from rlpipe.sources.base import Source
from rlpipe.sources.opening import open_source
from rlpipe.sources.render import DEFAULT_FPS, as_picture, starting_to_film
from rlpipe.spec.env_config import EnvConfig
from rlpipe.spec.errors import RunError
from rlpipe.spec.reports import EvaluationRequest
from rlpipe.spec.turns import Step, Turns
from rlpipe.store.checkpoints import Checkpoint


@dataclass
class Episode:
    total_reward: float = 0.0
    steps: int = 0
    ended: bool = False  # false if the video stops before the episode does


@dataclass(frozen=True)
class Video:
    pictures: Iterator[np.ndarray]  # [H, W, 3] each; advancing the iterator steps the environment
    fps: float
    episode: Episode  # updated as the pictures are taken


class _Progress(Observer):
    """Counts the episode's reward and steps, and notes whether the environment has moved since the last picture."""

    def __init__(self, seating: Seating) -> None:
        self._seating, self.episode, self.has_moved = seating, Episode(), True

    def observe(self, step: Step) -> None:
        self.episode.total_reward += sum(float(self._seating.ours(turns).reward.sum()) for turns in step.turns)
        if step.ended is not None and len(step.ended.copy):
            self.episode.steps, self.episode.ended = int(step.ended.length[0]), not step.ended.was_cut[0]
            if step.ended.crashes:
                raise RunError(step.ended.crashes[0])

    def acted(self, turns: Turns, action: np.ndarray) -> None:
        if not (self.has_moved or turns.done.all()):
            self.episode.steps, self.has_moved = self.episode.steps + 1, True


def _close(source: Source) -> None:
    with contextlib.suppress(Exception):  # a renderer that failed to start may fail to stop
        source.close()


@contextlib.contextmanager
def filming(saved: Checkpoint, config: EnvConfig, seed: int) -> Iterator[Video]:
    """Open the environment and yield a `Video` of one episode. Raises ConfigError if the environment cannot render.

    Against an opponent, the policy plays the first team.
    """
    with contextlib.ExitStack() as opened:
        with starting_to_film(config.name, opened.close):
            source = open_source(config.model_copy(update={"threaded": False}), 1, seed=seed, renders=True)
            opened.callback(_close, source)
            source.reset(seed)
            as_picture(source.picture())
        import torch  # imported here, since these load slowly and the environment may not be able to render

        from rlpipe.runtime.scoring import evaluator_of, policy_in

        torch.set_num_threads(1)
        evaluator = evaluator_of(saved, seed, source)
        evaluator.observers.append(progress := _Progress(evaluator.seating))

        def pictures() -> Iterator[np.ndarray]:
            evaluator.start(EvaluationRequest(policy_in(saved), seed, 1))
            while evaluator.advance(0) is None:
                if progress.has_moved:
                    progress.has_moved = False
                    yield as_picture(source.picture())

        fps = (getattr(source.own_env, "metadata", None) or {}).get("render_fps") or DEFAULT_FPS
        yield Video(pictures(), fps, progress.episode)
