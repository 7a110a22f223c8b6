"""The rows of docs/results.md."""

from dataclasses import dataclass

from door_key import DEMONSTRATIONS, DOOR_KEY


@dataclass(frozen=True)
class Task:
    title: str
    algorithm: str
    overrides: str
    seconds: int | None  # of training, at most
    target: float | None  # None for a control or an ablation
    episodes: int
    seeds: int = 3
    # A run ends early at an evaluation this high. Above the target, since the best evaluation is a lucky one.
    enough: float | None = None
    env_steps: int | None = None


_POPGYM = "env=gym env.id=popgym-RepeatPreviousEasy-v0"
_CUE = (
    "cluster=inline algorithm=r2d2 env=gym env.id=benchmarks.memory_task:HeldCue-v0 evaluation.episodes=64 "
    "algorithm.sequence_length=8 algorithm.core_size=32 network.hidden=[32] algorithm.lr=3e-3"
)
_T_MAZE = "experiment=long_memory env=gym env.id=benchmarks.memory_task:TMaze-v0"
_CLIFF = "algorithm=ppo env=gym env.id=CliffWalking-v1 +env.kwargs.max_episode_steps=200"
_LAVA = "env=gym env.id=MiniGrid-LavaGapS5-v0 env.wrappers=[minigrid.wrappers.FlatObsWrapper]"
_SHOWN = f"algorithm=r2d2 env=gym env.id={DOOR_KEY} replay.demonstrations={DEMONSTRATIONS}"
_NO_STATE, _NO_BURN_IN = "algorithm.stored_state=false", "algorithm.burn_in=0"


def _ablation(title: str, overrides: str) -> Task:
    # Inline and to a step count, so that every variant gets the same updates whatever they cost.
    return Task(f"HeldCue, {title}", "R2D2", f"{_CUE} {overrides}", None, None, 100, env_steps=200_000)


def _minatar(game: str, target: float) -> Task:
    title = f"MinAtar {game.title().replace('_', '')}"
    return Task(title, "Ape-X", f"env=minatar env.game={game}", 300, target, 50, seeds=2, enough=1.3 * target)


def _pong(algorithm: str, seconds: int, sticky: bool = False) -> Task:
    title, name = "Pong, sticky" if sticky else "Pong", {"apex": "Ape-X", "r2d2": "R2D2"}[algorithm]
    overrides = f"experiment=pong_{algorithm}_cpu" + " env.protocol.sticky_actions=0.25" * sticky
    return Task(title, name, overrides, seconds, 18, 10, seeds=2, enough=19.5)


def _atari(game: str, target: float, enough: float) -> Task:
    overrides = f"experiment=atari_cpu env.game={game}"
    return Task(f"{game.title()}, sticky", "Ape-X", overrides, 900, target, 10, seeds=1, enough=enough)


def _long_memory(env: str, target: float, enough: float) -> Task:
    overrides = f"experiment=long_memory env=gym env.id=popgym-{env}-v0"
    return Task(f"POPGym {env}", "R2D2, LRU", overrides, 600, target, 100, seeds=2, enough=enough)


def _no_velocity(algorithm: str) -> Task:
    overrides = f"algorithm={algorithm.lower()} algorithm.core=lru env=cartpole_no_velocity"
    return Task("CartPole without velocities", f"{algorithm}, LRU", overrides, 120, 475, 100, seeds=2, enough=495)


def _sparse(name: str, title: str, env: str, seconds: int, target: float, enough: float) -> dict[str, Task]:
    """With its control."""
    env = f"env=gym env.id={env}"
    return {
        name: Task(title, "Agent57", f"algorithm=agent57 {env}", seconds, target, 100, seeds=2, enough=enough),
        f"{name}_control": Task(title, "R2D2", f"algorithm=r2d2 {env}", seconds, None, 100, seeds=1, enough=enough),
    }


def _misleading(title: str, env: str, target: float, enough: float, seconds: int = 600) -> Task:
    overrides = f"algorithm=agent57 env=gym env.id=benchmarks.exploration_tasks:{env}"
    return Task(title, "Agent57", overrides, seconds, target, 100, seeds=2, enough=enough)


def _dense(algorithm: str, breakout_steps: int, cartpole_steps: int | None = None) -> dict[str, Task]:
    name, chosen = algorithm.lower(), f"algorithm={algorithm.lower()}"
    breakout, seconds = f"{chosen} env=minatar env.game=breakout", None if cartpole_steps else 120
    return {
        f"cartpole_{name}": Task("CartPole-v1", algorithm, chosen, seconds, 475, 100, 2, 495, cartpole_steps),
        f"breakout_{name}": Task("MinAtar Breakout", algorithm, breakout, None, None, 50, 2, env_steps=breakout_steps),
    }


def _mujoco(env: str, algorithm: str, target: float, enough: float) -> Task:
    name = {"apex_dpg": "Ape-X DPG", "sac": "SAC"}[algorithm]
    return Task(env, name, f"algorithm={algorithm} env=gym env.id={env}", 600, target, 20, seeds=1, enough=enough)


TASKS = {
    "cartpole": Task("CartPole-v1", "Ape-X", "", 60, 475, 100, seeds=5, enough=495),
    "pong_apex": _pong("apex", 300),
    "pong_r2d2": _pong("r2d2", 300),
    "sticky_pong_apex": _pong("apex", 600, sticky=True),
    "sticky_pong_r2d2": _pong("r2d2", 900, sticky=True),
    "atari_pong": _atari("pong", 15, 18),
    "atari_boxing": _atari("boxing", 30, 45),
    "atari_freeway": _atari("freeway", 29.6, 31),
    "atari_breakout": _atari("breakout", 35, 45),
    "asterix": _minatar("asterix", 65),
    "breakout": _minatar("breakout", 75),
    "freeway": _minatar("freeway", 60),
    "seaquest": _minatar("seaquest", 80),
    "space_invaders": _minatar("space_invaders", 185),
    "acrobot": Task("Acrobot-v1", "Ape-X", "env=gym env.id=Acrobot-v1", 60, -90, 100, enough=-82),
    "lunar_lander": Task("LunarLander-v3", "Ape-X", "env=gym env.id=LunarLander-v3", 300, 200, 100, enough=235),
    "lava_gap": Task("LavaGapS5, 2,835 entries", "Ape-X", _LAVA, 60, 0.9, 100, seeds=2, enough=0.94),
    "no_velocity": Task(
        "CartPole without velocities", "R2D2", "algorithm=r2d2 env=cartpole_no_velocity", 120, 475, 100, enough=495
    ),
    "repeat_previous": Task(
        "POPGym RepeatPreviousEasy", "R2D2", f"algorithm=r2d2 {_POPGYM}", 120, 0.95, 100, enough=0.98
    ),
    "no_velocity_control": Task("CartPole without velocities", "Ape-X", "env=cartpole_no_velocity", 120, None, 100, 1),
    "repeat_previous_control": Task("POPGym RepeatPreviousEasy", "Ape-X", _POPGYM, 120, None, 100, 1),
    "long_previous": _long_memory("RepeatPreviousMedium", 0.8, 0.95),
    "long_first": _long_memory("RepeatFirstMedium", 0.95, 0.99),
    "long_count": _long_memory("CountRecallEasy", 0.5, 0.65),
    # A return of 3.8 is 95% right turns, with no step into a wall.
    "t_maze": Task("T-maze of 100 steps", "R2D2, LRU", _T_MAZE, 300, 3.8, 100, seeds=2, enough=3.95),
    "no_velocity_ppo": _no_velocity("PPO"),
    "no_velocity_impala": _no_velocity("IMPALA"),
    **_sparse("deep_sea", "DeepSea 30", "benchmarks.deep_sea:DeepSea-v0", 300, 0.99, 0.98),
    **_sparse("door_key", "DoorKey-8x8", DOOR_KEY, 300, 0.9, 0.94),
    **_sparse("key_corridor", "KeyCorridorS3R3", "MiniGrid-KeyCorridorS3R3-v0", 1200, 0.8, 0.85),
    "noisy_deep_sea": _misleading("DeepSea 20, with noise", "NoisyDeepSea-v0", 0.95, 0.98),
    "noisy_door_key": _misleading("DoorKey-8x8, with noise", "NoisyDoorKey-v0", 0.9, 0.94),
    "lock": _misleading("Combination lock", "Lock-v0 +env.kwargs.blank_end=true", 1, 1, seconds=120),
    "door_key_shown": Task("DoorKey-8x8", "R2D2, 20 demonstrations", _SHOWN, 180, 0.9, 100, seeds=2, enough=0.965),
    **_dense("R2D2", 300_000, 60_000),
    **_dense("Agent57", 600_000),
    "dpg_pendulum": Task("Pendulum-v1", "Ape-X DPG", "algorithm=apex_dpg env=pendulum", 90, -200, 100, enough=-165),
    "dpg_half_cheetah": _mujoco("HalfCheetah-v5", "apex_dpg", 7000, 7500),
    "dpg_hopper": _mujoco("Hopper-v5", "apex_dpg", 2500, 3000),
    "sac_half_cheetah": _mujoco("HalfCheetah-v5", "sac", 7000, 7500),
    "sac_hopper": _mujoco("Hopper-v5", "sac", 2500, 3000),
    "ppo_cartpole": Task("CartPole-v1", "PPO", "algorithm=ppo", 30, 475, 100, enough=495),
    "ppo_acrobot": Task("Acrobot-v1", "PPO", "algorithm=ppo env=gym env.id=Acrobot-v1", 60, -100, 100, enough=-88),
    "ppo_pendulum": Task("Pendulum-v1", "PPO", "algorithm=ppo env=pendulum", 180, -250, 100, enough=-190),
    "ppo_cliff": Task("CliffWalking", "PPO", _CLIFF, 60, -17, 100, enough=-17),
    "a2c_cartpole": Task("CartPole-v1", "A2C", "algorithm=a2c", 60, 475, 100, enough=495),
    "cue_zero_state": _ablation("zero state", f"{_NO_STATE} {_NO_BURN_IN}"),
    "cue_burn_in": _ablation("burn-in", _NO_STATE),
    "cue_stored_state": _ablation("stored state", _NO_BURN_IN),
    "cue_both": _ablation("both", ""),
}
