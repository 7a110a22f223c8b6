"""One episode of a saved policy, picture by picture."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rlpipe.sources.games import Games
from rlpipe.sources.render import DEFAULT_FPS, FilmedEnv, as_picture, starting_to_film
from rlpipe.spec.config import EnvConfig, EvaluationConfig
from rlpipe.store.checkpoints import Checkpoint


@dataclass
class Episode:
    total_reward: float = 0.0
    steps: int = 0
    ended: bool = False  # false if the video stops before the episode does


@dataclass(frozen=True)
class Film:
    pictures: Iterator[np.ndarray]  # [H, W, 3] each; taking one plays a step
    fps: float
    episode: Episode  # so far


@contextlib.contextmanager
def film_env(saved: Checkpoint, config: EnvConfig, settings: EvaluationConfig, seed: int) -> Iterator[Film]:
    with contextlib.closing(FilmedEnv(config, seed)) as env:
        _use_one_thread()
        from rlpipe.runtime.policy import policy_of

        policy, episode = policy_of(saved), Episode()

        def pictures() -> Iterator[np.ndarray]:
            reward = 0.0
            yield env.picture()
            while not (episode.ended or episode.steps >= settings.max_episode_steps):
                action = policy.act(env.observation, reward, env.action_mask)
                reward, episode.ended = env.step(action)
                episode.total_reward += reward
                episode.steps += 1
                yield env.picture()

        yield Film(pictures(), env.fps, episode)


@contextlib.contextmanager
def film_game(saved: Checkpoint, config: EnvConfig, settings: EvaluationConfig, seed: int) -> Iterator[Film]:
    """Under self-play, the policy has the first seat."""
    with contextlib.ExitStack() as opened:
        with starting_to_film(config.name, opened.close):
            games = opened.enter_context(contextlib.closing(Games(config, 1, render_mode="rgb_array")))
            games.reset(seed)
            as_picture(games.render())
        _use_one_thread()
        from rlpipe.acting.players import MakePlayer, RandomPlayer, play_once, saved_player
        from rlpipe.runtime.evaluators import opponent_of
        from rlpipe.runtime.rebuild import algorithm_from

        algorithm = algorithm_from(saved.config, saved.spec, saved.snapshot.counters)
        makers: list[MakePlayer] = [saved_player(algorithm, saved.snapshot.weights, settings.stochastic)]
        makers += [opponent_of(config, settings, saved.spec) or RandomPlayer] * config.self_play
        rng, episode = np.random.default_rng(seed), Episode()
        seating = np.arange(len(games.agents))[None] * config.self_play

        def pictures() -> Iterator[np.ndarray]:
            players = [make(games, rng) for make in makers]
            for turns, _ in play_once(games, players, seating, seed, settings.max_episode_steps):
                episode.total_reward += float(turns.reward[seating[0, turns.seat] == 0].sum())
                for whole in turns.ended:
                    episode.ended = not (whole.was_cut or whole.crash)
                yield as_picture(games.render())
                episode.steps += not (turns.ended or turns.done.all())
            episode.steps = whole.length

        yield Film(pictures(), getattr(games.first_env, "metadata", {}).get("render_fps") or DEFAULT_FPS, episode)


def _use_one_thread() -> None:
    import torch  # late, since it is slow to load and there may be nothing to film

    torch.set_num_threads(1)
