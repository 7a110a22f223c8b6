"""Demonstrations of MiniGrid's DoorKey, by a planner that sees the whole grid."""

import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DOOR_KEY = "MiniGrid-DoorKey-8x8-v0"
DEMONSTRATIONS = "outputs/benchmarks/door_key"  # from the repository's root
_LEFT, _RIGHT, _FORWARD, _PICK_UP, _TOGGLE = 0, 1, 2, 3, 5
_AHEAD = (1, 0), (0, 1), (-1, 0), (0, -1)


def _way_to_face(world: Any, kind: str) -> list[int]:
    """The fewest turns and moves, by breadth-first search."""
    start = (*world.agent_pos, world.agent_dir)
    ways, queue = {start: []}, deque([start])
    while True:
        x, y, facing = place = queue.popleft()
        ahead = x + _AHEAD[facing][0], y + _AHEAD[facing][1]
        thing = world.grid.get(*ahead)
        if thing and thing.type == kind:
            return ways[place]
        moves = {_LEFT: (x, y, (facing - 1) % 4), _RIGHT: (x, y, (facing + 1) % 4)}
        if thing is None or thing.can_overlap():
            moves[_FORWARD] = (*ahead, facing)
        for action, after in moves.items():
            if after not in ways:
                ways[after] = [*ways[place], action]
                queue.append(after)


def _solution(world: Any) -> Iterator[int]:
    for kind, action in (("key", _PICK_UP), ("door", _TOGGLE), ("goal", _FORWARD)):
        yield from (*_way_to_face(world, kind), action)


def write_demonstrations(folder: Path, episodes: int = 20) -> None:
    import gymnasium
    import minari
    import minigrid  # noqa: F401
    import numpy as np
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    env = gymnasium.wrappers.FilterObservation(gymnasium.make(DOOR_KEY), ["direction", "image"])
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space, jpeg_encoding=False)
    storage.update_metadata({"dataset_id": "door_key-v0", "minari_version": minari.__version__})
    for seed in range(episodes):
        first, _ = env.reset(seed=10**6 + seed)
        steps = [(action, *env.step(action)[:4]) for action in _solution(env.unwrapped)]
        actions, later, rewards, terminations, truncations = zip(*steps, strict=True)
        episode = EpisodeBuffer(
            observations={name: np.array([obs[name] for obs in (first, *later)]) for name in first},
            actions=list(actions),
            rewards=list(rewards),
            terminations=list(terminations),
            truncations=list(truncations),
        )
        storage.update_episodes([episode])
