"""Builds what a learner reads from: a replay if it is off-policy, a queue if it is on-policy, or a dataset."""

from typing import Any

from rlpipe.algorithms.base import Algorithm
from rlpipe.algorithms.off_policy import OffPolicy
from rlpipe.algorithms.on_policy import OnPolicy
from rlpipe.replay.feed import Feed
from rlpipe.replay.hindsight import HindsightView
from rlpipe.replay.logged import LoggedShard, as_fragment
from rlpipe.replay.on_device import replay_device
from rlpipe.replay.queue import RolloutQueue
from rlpipe.replay.rollouts import Rollouts, Steps
from rlpipe.replay.shard import Shard
from rlpipe.replay.views import TransitionView
from rlpipe.sources.dataset import Logs
from rlpipe.sources.episodes import Episodes
from rlpipe.sources.goals import Goals
from rlpipe.spec.config import Experiment, ReplayConfig
from rlpipe.spec.group import Group


def make_feed(algorithm: Algorithm, config: Experiment, group: Group, seed: int, goals: Goals | None = None) -> Feed:
    """Build a replay or an on-policy queue. If `goals` is given, the replay relabels goals in hindsight."""
    if isinstance(algorithm, OffPolicy):
        return _replay(algorithm, config, group, seed, goals)
    assert isinstance(algorithm, OnPolicy)
    return _queue(algorithm, config, group, seed)


def make_logged_feed(algorithm: Algorithm, config: Experiment, group: Group, seed: int, episodes: Episodes) -> Feed:
    from rlpipe.replay.buffer import ReplayBuffer  # late, since it loads numba

    assert isinstance(algorithm, OffPolicy)
    spec, columns, view = algorithm.spec, algorithm.extra_columns(), algorithm.view()
    reward, state_size = algorithm.learning_reward(episodes.reward), _stored_state_size(algorithm)
    rows = as_fragment(episodes, reward, spec, columns, view.window(spec).after, state_size)
    ratios = {"samples_per_insert": 1, "max_samples_per_insert": None}  # so that the learner never polls for fragments
    replay = config.replay.model_copy(update={"capacity": rows.final.size, **ratios})
    buffer = ReplayBuffer(spec, replay, view, seed, columns, replay_device(config, spec, replay.capacity))
    buffer.add(rows)
    return LoggedShard(buffer, replay, algorithm.settings.batch_size, group, "")


def follow_schedules(feed: Feed, algorithm: Algorithm, replay: ReplayConfig) -> None:
    """Pass the current values of the scheduled settings on to a replay."""
    if not (isinstance(feed, Shard) and isinstance(algorithm, OffPolicy)):
        return
    view: Any = algorithm.view()  # the view discounts rewards, so it must be rebuilt with the current gamma
    if isinstance(feed.buffer.view, HindsightView):
        feed.buffer.view.plain = view
    else:
        feed.buffer.view = view
    scheduled = replay.values_at(algorithm.run_clock.env_steps)
    feed.demonstration_share = scheduled.get("demonstration_share", replay.demonstration_share)
    if replay.prioritized:
        feed.buffer.beta = scheduled.get("beta", replay.beta)


def _queue(algorithm: OnPolicy, config: Experiment, group: Group, seed: int) -> RolloutQueue:
    cluster, settings = config.cluster, algorithm.settings
    fragments = algorithm.fragments_per_round(cluster, group.size)
    envs = fragments * cluster.num_envs_per_env_runner
    minibatches = max(1, envs * group.size * cluster.rollout_fragment_length // settings.batch_size)
    view, minibatches = (Rollouts, min(minibatches, envs)) if algorithm.time_major else (Steps, minibatches)
    return RolloutQueue(fragments, minibatches, settings.num_epochs, settings.max_policy_lag, seed, view)


def _replay(algorithm: OffPolicy, config: Experiment, group: Group, seed: int, goals: Goals | None) -> Shard:
    # These are imported late, since they load numba, which takes 50 MB and which only a replay needs.
    from rlpipe.replay.buffer import ReplayBuffer
    from rlpipe.replay.demonstrations import TaughtShard

    spec, columns, batch_size = algorithm.spec, algorithm.extra_columns(), algorithm.settings.batch_size
    replay = config.replay.model_copy(update={"capacity": config.replay.capacity // group.size})
    device = replay_device(config, spec, replay.capacity)

    def make_buffer(capacity: int, seed: int = seed + 1) -> ReplayBuffer:
        sized = replay.model_copy(update={"capacity": capacity})
        return ReplayBuffer(spec, sized, algorithm.view(), seed, columns, device)

    buffer = make_buffer(replay.capacity, seed)
    if goals:
        assert isinstance(buffer.view, TransitionView)
        buffer.view = algorithm.hindsight_view(buffer.view, goals, algorithm.learning_reward, buffer.rng)
    layout = f"{buffer.window.before} rows before, {buffer.window.after} after, state from {algorithm.state_lag()}"
    layout += "".join(f", {name} {list(column.shape)} {column.dtype}" for name, column in sorted(columns.items()))
    if replay.demonstrations is None:
        return Shard(buffer, replay, batch_size, group, layout)
    shard = TaughtShard(buffer, replay, batch_size, group, layout)
    episodes = Logs.of(config).read(spec)
    shard.load_demonstrations(episodes, make_buffer, algorithm.learning_reward, _stored_state_size(algorithm))
    return shard


def _stored_state_size(algorithm: OffPolicy) -> int:
    return 0 if algorithm.state_lag() is None else algorithm.state_size
