"""Atari games on ale-py's vector environment."""

from typing import Any

from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode

from rlpipe.core.config import EnvConfig
from rlpipe.core.errors import ConfigError, suggest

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
    from_protocol: dict[str, Any] = {
        "repeat_action_probability": protocol.sticky_actions,
        "noop_max": protocol.noop_max,
        "full_action_space": protocol.full_action_space,
        "use_fire_reset": protocol.fire_on_reset,
        "max_num_frames_per_episode": protocol.max_frames,
        "frameskip": protocol.frame_skip,
        "stack_num": protocol.frame_stack,
    }
    for key in config.kwargs:
        if key in _FIXED or key in from_protocol:
            raise ConfigError(f"env.kwargs.{key} cannot be set on Atari.\nThe protocol is set under env.protocol.")
    # One emulator thread, since a runner is given one core.
    return AtariVectorEnv(game, num_envs, **{"num_threads": 1, **config.kwargs, **from_protocol, **_FIXED})
