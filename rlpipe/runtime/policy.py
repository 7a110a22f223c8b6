"""Loads a saved policy and acts with it."""

import copy
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optree
from numpy.typing import ArrayLike
from torch import nn

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import BaseAlgorithm, Decision
from rlpipe.algorithms.modules import set_weights
from rlpipe.runtime.rebuild import GREEDY, Randomness, algorithm_from
from rlpipe.spec.errors import ConfigError
from rlpipe.spec.fragment import Arrays
from rlpipe.spec.objects import as_targets, put
from rlpipe.spec.spaces import MASK, STATE, Observation, ObsPart
from rlpipe.store.checkpoints import Checkpoint, load_checkpoint
from rlpipe.store.trust import ACTING, Trust, admit

MISSING_REWARD = (
    "this policy reads the previous step's reward, and got none in the middle of an episode.\n"
    "Pass it as {argument}, and {start} when an episode starts. "
    "If the reward is unknown where the policy acts, train with algorithm.feed_reward=false."
)


class Policy:
    """Acts in one environment or in a batch of them. `load_policy` makes one.

    Attributes:
        last_value: The value estimate at the last `act`, in units of reward: a float, or [B] for a batch. It is
            None before the first `act`, and if the critic reads something that `act` was not given, such as a key of
            `network.critic_only` or a game's global state. Behaviour cloning has no value estimate.
    """

    def __init__(self, algorithm: BaseAlgorithm, weights: Arrays, as_evaluated: Randomness = GREEDY) -> None:
        self._spec, self._as_evaluated = algorithm.spec, as_evaluated
        self._actor_parts = self._spec.for_actor().observed_parts
        self._agent = Agent(algorithm, num_envs=1)
        load_weights(self._agent.module, weights)
        self._rng = np.random.default_rng()
        self._starting = np.ones(1, bool)  # [B]: true where the next observation starts an episode
        self.reset()

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Forget the episodes so far. Call it before the first observation of each episode.

        Args:
            mask: For a batch, [B] booleans that say which environments start a new episode. By default all do, and
                the next batch may have another size.

        Raises:
            ValueError: `mask` is not one boolean for each environment.
        """
        if mask is None:
            self.last_value: Any = None
            self._last_action: np.ndarray | None = None
            self._starting[:] = True
            return
        mask = np.asarray(mask)
        has_acted = self._last_action is not None
        if mask.dtype != bool or mask.ndim != 1 or (has_acted and mask.shape != self._starting.shape):
            count = len(self._starting) if has_acted else "B"
            raise ValueError(f"mask is {count} booleans, and got {mask.dtype} of shape {mask.shape}")
        if has_acted:
            self._starting |= mask

    def act(
        self,
        observation: Any,
        reward: ArrayLike | None = None,
        action_mask: Any = None,
        stochastic: bool | None = None,
    ) -> Any:
        """Choose an action, for one observation or for a batch.

        Args:
            observation: The observation as the environment gives it. A batch has a leading axis B in each of its
                arrays, as in Gymnasium's vector environments. The keys of `network.critic_only` may be left out, and
                never change the action.
            reward: The previous step's reward: a number, or [B] for a batch. A recurrent policy needs it
                from an episode's second step on, unless it was trained with `algorithm.feed_reward=false`.
            action_mask: True or 1 for each allowed option, as the environment gives it: one array, a tuple or list
                with an array for each choice, or a dict like the Dict of actions. For a batch, each array has a
                leading axis B, or it is a list of B masks. It is required if the run's `env.action_mask` is `info` or
                `method`. A mask that is part of the observation is obeyed without this argument.
            stochastic: By default the policy acts as the run's evaluations did, under `evaluation.stochastic` and
                `evaluation.epsilon`. False takes the greedy action. True samples from the policy's distribution,
                which makes no difference for a deterministic policy such as Q-learning's.

        Returns:
            An action in the environment's own type, or a batch of them as a vector environment takes it.

        Raises:
            ValueError: A shape is wrong, the reward is missing, or a recurrent policy's batch has changed its size
                without `reset()`.
        """
        batch = self._batch_size(observation)
        if batch and reward is not None and np.asarray(reward).shape not in ((), (batch,)):
            raise ValueError(f"reward is a number or has shape {(batch,)}, and got {np.asarray(reward).shape}")
        obs, has_value = self._encode(observation, batch)
        mask = self._mask(action_mask, obs, batch)
        self._resize(batch or 1)
        if self._last_action is not None:
            self._agent.observe(self._last_action, self._rewards(reward))
        if self._starting.any():
            self._agent.forget(self._starting)
            self._starting = np.zeros_like(self._starting)
        decision = self._agent.decide(obs, mask)
        allowed = self._spec.mask_in(obs) if mask is None else mask
        randomness = self._as_evaluated.chosen(stochastic)
        self._last_action = choose(self._agent.algorithm, decision, allowed, randomness, self._rng)
        actions: Any = self._spec.actions.decode(self._last_action)
        self.last_value = (decision.value.copy() if batch else float(decision.value[0])) if has_value else None
        return actions if batch else optree.tree_map(lambda x: x[0] if x.ndim > 1 else x[0].item(), actions)

    def _encode(self, observation: Any, batch: int | None) -> tuple[Observation, bool]:
        """Encode the observation, and return whether the critic has all its inputs. Missing ones are left blank."""
        obs, has_value = {}, self._agent.algorithm.has_value
        for part in self._spec.parts:
            if part.critic_only and not _holds(observation, part, batch):
                obs[part.name], has_value = part.blank(batch or 1), False
            elif part.name != MASK:
                obs[part.name] = part.encode(observation).copy()  # torch refuses read-only and flipped arrays
        return obs, has_value

    def _rewards(self, given: ArrayLike | None) -> np.ndarray:  # [B]
        if given is None and self._agent.algorithm.reads_reward and not self._starting.all():
            raise ValueError(MISSING_REWARD.format(argument="act(observation, reward=...)", start="call reset()"))
        rewards = np.asarray(0.0 if given is None else given, np.float32).reshape(-1)
        return np.broadcast_to(rewards, self._starting.shape).copy()

    def _mask(self, given: Any, obs: Observation, batch: int | None) -> np.ndarray | None:
        """Return the given mask as [B, options], combined with any mask in the observation.

        If the run was trained with a mask that is separate from the observation, the given one is also added to `obs`.
        """
        spec = self._spec
        if given is None:
            if spec.action_mask == MASK:
                raise ValueError("this policy was trained with an action mask, so act() needs action_mask=")
            return None
        try:
            mask = spec.actions.flat_mask(given, batch).reshape(batch or 1, -1)
        except ValueError as error:
            raise ValueError(f"action_mask {error}") from error
        if spec.action_mask == MASK:
            obs[MASK] = mask.astype(np.uint8)
        own = spec.mask_in(obs)
        return mask if own is None else mask & own

    def _batch_size(self, observation: Any) -> int | None:
        """Check the observation's shapes, and return its batch size, or None for a single observation."""
        leading: tuple[int, ...] | None = None
        for part in self._actor_parts:
            try:
                shape: Any = np.shape(part.select(observation))
            except (KeyError, IndexError, TypeError, ValueError):
                shape = "nothing that fits"
            if leading is None:
                leading = shape[:1] if shape[1:] == part.source_shape and 0 not in shape else ()
            if shape != (*leading, *part.source_shape):
                batch = f", with a leading {leading[0]} in this batch" if leading else ""
                raise ValueError(f"this policy takes {part.name} of shape {part.source_shape}{batch}, and got {shape}")
        return leading[0] if leading else None

    def _resize(self, count: int) -> None:
        if count == len(self._starting):
            return
        if self._last_action is not None and self._agent.algorithm.state_size:
            raise ValueError(
                f"this policy remembers {len(self._starting)} episodes, and got {count} observations; "
                "call reset() before a batch of another size"
            )
        self._agent = Agent(self._agent.algorithm, count, module=self._agent.module)
        self._starting, self._last_action = np.ones(count, bool), None


def choose(
    algorithm: BaseAlgorithm,
    decision: Decision[np.ndarray],
    mask: np.ndarray | None,  # [B, options]
    randomness: Randomness,
    rng: np.random.Generator,
) -> np.ndarray:  # [B] or [B, D]
    action = algorithm.sample(decision, rng) if randomness.stochastic else decision.action
    if randomness.epsilon:
        at_random = rng.random(len(action)) < randomness.epsilon
        action[at_random] = algorithm.spec.actions.random(rng, len(action), mask)[at_random]  # type: ignore[arg-type]
    return action


def _holds(observation: Any, part: ObsPart, batch: int | None) -> bool:
    """Whether the observation has a real value for a critic's part, and not merely a placeholder such as None."""
    if part.name == STATE:
        return False
    try:
        given = np.asarray(part.select(observation), np.float64)
    except (KeyError, IndexError, TypeError, ValueError):
        return False
    if given.shape != ((batch, *part.source_shape) if batch else part.source_shape) or not np.isfinite(given).all():
        return False
    if part.kind != "discrete":
        return True
    from_zero = part.arrange(given) - part.shift
    return bool(((from_zero >= 0) & (from_zero < part.sizes)).all())


def load_policy(
    run_dir: str | Path,
    checkpoint: str | int = "best",
    *,
    agent: str | None = None,
    network: type | None = None,
    algorithm: type | None = None,
    core: type | None = None,
    trust: bool | None = None,
) -> Policy:
    """Load a run's policy. It needs neither Ray nor the environment.

    Args:
        run_dir: The run's folder or URL.
        checkpoint: "best" (the highest evaluation; a tie goes to the newer), "latest", or the step of a snapshot.
        agent: If the run has several policies, the name of the one to load, or of an agent that it plays.
        network: The run's `Network` class, if it cannot be imported, such as one from a script or a notebook.
        algorithm: The run's algorithm class, if it cannot be imported.
        core: The class of the run's recurrent core, if it cannot be imported.
        trust: True lets the run call whatever code it names. By default, a run that you did not start here may name
            only rlpipe's code, classes of the expected base and your own modules. False allows only rlpipe's own
            classes and those passed here.

    Returns:
        The policy, on the CPU.

    Raises:
        ConfigError: There is no such checkpoint, or a class is missing, is not trusted or does not fit its weights.
    """
    targets = as_targets(network=network, algorithm=algorithm, core=core)
    return policy_of(for_acting(run_dir, checkpoint, targets, trust).for_agent(agent))


def policy_of(saved: Checkpoint) -> Policy:
    algorithm = algorithm_from(saved.config, saved.spec, saved.snapshot.counters)
    return Policy(algorithm, saved.snapshot.weights, Randomness.of(saved.config))


def for_acting(run_dir: str | Path, checkpoint: str | int, targets: Mapping[str, str], trust: Trust) -> Checkpoint:
    """Load a checkpoint, put the caller's classes in place of those that it names, and check that it is trusted."""
    saved = load_checkpoint(run_dir, checkpoint)
    config = copy.deepcopy(saved.config)
    for key, target in targets.items():
        put(config, key, target)
    return dataclasses.replace(saved, config=admit(config, run_dir, trust, ACTING, vouched=targets))


def load_weights(module: nn.Module, weights: Arrays) -> None:
    try:
        set_weights(module, weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[:2][-1].strip()
        raise ConfigError(
            f"the checkpoint's weights do not fit the network: {cause}\nUse the classes that the run was trained with."
        ) from error
