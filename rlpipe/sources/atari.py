"""Atari games on ale-py's vector environment."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, VectorEnv

from rlpipe.spec.env_config import AtariProtocol, EnvConfig
from rlpipe.spec.errors import ConfigError, suggest

_FRAMES_PER_S = 60
# Arguments that would break whole-episode returns, raw rewards or the replay's frame stacks.
_FIXED: dict[str, Any] = {
    "reward_clipping": False,
    "episodic_life": False,
    "life_loss_info": False,
    "grayscale": True,
    "batch_size": 0,
    "autoreset_mode": AutoresetMode.NEXT_STEP,
}


def make_atari(config: EnvConfig, num_envs: int) -> AtariVectorEnv:
    game, protocol = config.game or "", config.protocol
    assert protocol is not None
    if game not in roms.get_all_rom_ids():
        raise ConfigError(f"unknown Atari game {game}.\n{suggest(game, roms.get_all_rom_ids())}")
    from_protocol = _from_protocol(protocol)
    for key in config.kwargs:
        if key in _FIXED or key in from_protocol:
            raise ConfigError(f"env.kwargs.{key} cannot be set on Atari.\nThe protocol is set under env.protocol.")
    # We use one emulator thread by default, since a runner is given one core.
    return AtariVectorEnv(game, num_envs, **{"num_threads": 1, **config.kwargs, **from_protocol, **_FIXED})


@dataclass
class _Emulator:
    env: AtariVectorEnv  # a vector environment with a single copy
    rests: bool = False
    outcome: Any = None  # what its last step returned


class SeparateGames(VectorEnv):
    """Atari games with a vector environment each, so that some copies can pause. ALE's own always steps them all."""

    def __init__(self, config: EnvConfig, num_envs: int) -> None:
        self.emulators: list[_Emulator] = []  # for `close`, if the next line raises
        self.num_envs, self.emulators = num_envs, [_Emulator(make_atari(config, 1)) for _ in range(num_envs)]
        self.single_observation_space = self.emulators[0].env.single_observation_space
        self.single_action_space = self.emulators[0].env.single_action_space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return _joined([each.env.reset(seed=seed + index) for index, each in enumerate(self.emulators)])

    def step(self, actions: Any) -> Any:
        for each, action in zip(self.emulators, actions, strict=True):
            if not each.rests:
                each.outcome = each.env.step(action[None])
        return _joined([each.outcome for each in self.emulators])

    def close_extras(self, **options: Any) -> None:
        for each in self.emulators:
            each.env.close()


class FilmedGame(SeparateGames):
    """An Atari game that can render, for videos.

    ALE's vector environment cannot render. So a twin gets the same seed and actions, and observes the whole screen.
    """

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config, 1)
        assert config.protocol is not None
        self.metadata = {"render_fps": _FRAMES_PER_S / config.protocol.frame_skip}
        screen: dict[str, Any] = {
            "grayscale": False,
            "img_height": 210,
            "img_width": 160,
            "stack_num": 1,
            "num_threads": 1,
        }
        self._twin = AtariVectorEnv(config.game or "", 1, **_FIXED | _from_protocol(config.protocol) | screen)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._screen: Any = self._twin.reset(seed=seed)[0]
        return super().reset(seed=seed)

    def step(self, actions: Any) -> Any:
        self._screen = self._twin.step(actions)[0]
        return super().step(actions)

    def render(self) -> Any:
        return (self._screen[0, -1],)

    def close_extras(self, **options: Any) -> None:
        self._twin.close()
        super().close_extras(**options)


def _from_protocol(protocol: AtariProtocol) -> dict[str, Any]:
    return {
        "repeat_action_probability": protocol.sticky_actions,
        "noop_max": protocol.noop_max,
        "full_action_space": protocol.full_action_space,
        "use_fire_reset": protocol.fire_on_reset,
        "max_num_frames_per_episode": protocol.max_frames,
        "frameskip": protocol.frame_skip,
        "stack_num": protocol.frame_stack,
    }


def _joined(outcomes: list[Any]) -> tuple[Any, ...]:
    *arrays, infos = zip(*outcomes, strict=True)
    keys = set.intersection(*map(set, infos))
    return *map(np.concatenate, arrays), {key: np.concatenate([info[key] for info in infos]) for key in keys}
