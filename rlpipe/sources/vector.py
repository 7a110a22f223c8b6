"""Steps a Gymnasium vector environment in any autoreset mode, whether its arrays are NumPy's, torch's or JAX's."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rlpipe.sources.arrays import as_numpy, converter_like
from rlpipe.sources.faults import InterfaceError, MaskError, described, unpacked
from rlpipe.sources.gym import copies_in, is_envpool
from rlpipe.sources.reading import Codec
from rlpipe.sources.threaded import ThreadedVectorEnv
from rlpipe.spec.calls import Call
from rlpipe.spec.errors import RunError, WorkerLost, describe
from rlpipe.spec.spaces import MASK, Observation

_FINAL_OBS = "final_obs", "final_observation"  # as Gymnasium calls it, and as it did before version 1


@dataclass(slots=True)
class Outcome:
    obs: Observation  # [B, ...]
    reward: np.ndarray  # [B]
    terminated: np.ndarray  # [B]
    truncated: np.ndarray  # [B]
    done: np.ndarray  # [B]
    info: Mapping[str, Any]
    # If the copies that are done were reset within this step, `obs` holds the first observations of their next
    # episodes, and these two fields describe the end of the episodes that are over.
    last_obs: Observation | None = None  # [done.sum(), ...]
    last_info: Mapping[str, Any] | None = None
    was_cut: np.ndarray | None = None  # [B], the copies that were truncated because the caller asked for it


class Vector:
    def __init__(
        self, env: VectorEnv, name: str, codec: Codec, options: dict[str, Any] | None = None, calls_mask: bool = False
    ) -> None:
        """`options` are passed to every reset. With `calls_mask`, the masks come from the method `action_masks`."""
        self.env, self.name, self.count = env, name, int(env.num_envs)
        self.copies = copies_in(env)  # none in a batched simulator
        self._codec, self._options = codec, {} if self.copies else options or {}  # single copies have theirs already
        self._calls_mask = calls_mask and not self.copies
        self._action_masks = self.method("action_masks") if self._calls_mask else None
        # All vector environments of one class may share `metadata`, so we prefer the instance's own attribute.
        declared = getattr(env.unwrapped, "autoreset_mode", None) or (env.metadata or {}).get("autoreset_mode")
        self.declares_mode, self._mode = declared is not None, _as_mode(declared, name)
        self._none = self._was_done = np.zeros(self.count, bool)
        self._steps = 0
        self.info: Mapping[str, Any] = {}  # the newest `info`

    @property
    def resets_at_once(self) -> bool:
        """Whether a copy is reset within the step that ends its episode. Otherwise its next action resets it."""
        return self._mode != AutoresetMode.NEXT_STEP

    @property
    def resets_on_request(self) -> bool:
        return self._mode == AutoresetMode.DISABLED

    def rest(self, resting: np.ndarray) -> None:  # [B] bool
        """Pause these copies until the next reset, if they can be stepped separately. Their results must be ignored."""
        copies: Any = self.copies or getattr(self.env, "emulators", [])
        for copy, rests in zip(copies, resting.tolist(), strict=False):
            copy.rests = rests

    def reset(self, seed: int) -> Observation:
        self.rest(self._none)
        try:
            # EnvPool takes its seed when it is made, and warns of any other.
            raw, self.info = self._reset(self._options, **({} if is_envpool(self.env) else {"seed": seed}))
            self._convert, self._was_done = converter_like(raw), self._none
            return self._read(raw, self.info, self._none, self._none)
        except MaskError as error:
            raise self._broken_mask(error) from error
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"the environment {self.name} failed in reset with {describe(error)}") from error

    def step(self, action: Any, cut: np.ndarray | None = None, resting: np.ndarray | None = None) -> Outcome:
        """Step all copies.

        `cut` [B] selects episodes to truncate, which works only if `resets_on_request` is true. The masks of the
        `resting` copies [B] are not checked.
        """
        self._steps += 1
        try:
            given = self.env.step(self._convert(self._codec.decode(action)))
            raw, reward, terminated, truncated, self.info = unpacked(given, "step", self.name)
            reward = self._column("reward", reward, float)
            terminated, truncated = self._column("terminated", terminated), self._column("truncated", truncated)
            self._codec.check_rewards(reward)
            outcome = Outcome({}, reward, terminated, truncated, terminated | truncated, self.info)
            if self._mode == AutoresetMode.NEXT_STEP:
                self._check_resets_later(outcome)
                ends = (terminated, outcome.done) if resting is None else (terminated | resting, outcome.done | resting)
                outcome.obs = self._read(raw, self.info, *ends)
            elif self._mode == AutoresetMode.SAME_STEP:
                self._after_own_reset(outcome, raw)
            else:
                self._reset_those_done(outcome, raw, self._none if cut is None else cut)
            return outcome
        except MaskError as error:
            raise self._broken_mask(error) from error
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            # Single copies have already used up their restarts. A batched simulator can be restarted only by replacing
            # its runner, which WorkerLost asks for.
            kind = RunError if self.copies else WorkerLost
            raise kind(f"the environment {self.name} raised {describe(error)}") from error

    def call(self, call: Call) -> None:
        """Call a method of every copy, or of a batched simulator as a whole."""
        copies = self.copies
        known = copies[0].has_wrapper_attr(call.method) if copies else self.method(call.method)
        if not known or call.method.startswith("_"):
            native = "" if copies else " It runs as one native vector environment; env._target_ makes single copies."
            raise RunError(
                f"call_envs: the environment {self.name} has no public method {call.method}.\n"
                f"Add it to the environment or to a wrapper.{native}"
            )
        try:
            for index, copy in enumerate(copies):
                if isinstance(self.env, ThreadedVectorEnv):
                    self.env.envs[index].call(copy.env.call_and_remember, call)
                else:
                    copy.env.call_and_remember(call)
            if not copies:
                call.apply(self.method(call.method))
        except (Exception, SystemExit) as error:
            raise RunError(f"call_envs: {call.method} of {self.name} raised {describe(error)}") from error

    def method(self, name: str) -> Any:
        """Find a method on a batched simulator, its wrappers or the single copies inside it, or else return None."""
        env: Any = self.env
        while not hasattr(env, name) and env is not env.unwrapped:
            env = env.env
        is_gymnasiums = isinstance(env, SyncVectorEnv | AsyncVectorEnv) and not hasattr(env, name)
        if is_gymnasiums and env.call("has_wrapper_attr", name)[0]:
            return functools.partial(env.call, name)
        return getattr(env, name, None)

    def render_first(self) -> Any:
        """A picture of the first copy, or of all copies if the batched simulator draws them in one picture."""
        pictures: Any = self.env.render()
        return as_numpy(pictures[0] if isinstance(pictures, tuple | list) or np.ndim(pictures) == 4 else pictures)

    def close(self) -> None:
        close(self.env)

    def _reset(self, options: dict[str, Any], **arguments: Any) -> Any:
        arguments |= {"options": dict(options)} if options else {}
        return unpacked(self.env.reset(**arguments), "reset", self.name)

    def _read(self, raw: Any, info: Mapping[str, Any], terminated: np.ndarray, done: np.ndarray) -> Observation:
        if self._calls_mask and not self._action_masks:
            raise MaskError("it has no action_masks().\nGive it that method, or change env.action_mask.")
        masks = self._action_masks() if self._action_masks else info.get(MASK)
        return self._codec.checked(self._codec.batch(raw, self.count), masks, terminated, done)

    def _column(self, what: str, given: Any, dtype: type = bool) -> np.ndarray:  # [B]
        try:
            return as_numpy(given, dtype).reshape(self.count)
        except (TypeError, ValueError) as error:
            raise InterfaceError(
                f"the step of {self.name} gave {described(given)} as `{what}`.\n"
                f"Return an array with one value for each of its {self.count} copies."
            ) from error

    def _check_resets_later(self, outcome: Outcome) -> None:
        """Refuse a simulator that resets within the step without saying so, since we would split episodes wrongly."""
        if self.copies:
            return
        was_done, self._was_done = self._was_done, outcome.done
        went_on = not self.declares_mode and (outcome.reward[was_done].any() or outcome.done[was_done].any())
        if went_on or _FINAL_OBS[0] in outcome.info or _FINAL_OBS[1] in outcome.info:
            raise InterfaceError(
                f"{self.name} resets a copy within the step that ends its episode, and does not say so.\n"
                'Give it metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}.'
            )

    def _after_own_reset(self, outcome: Outcome, raw: Any) -> None:
        info, done = outcome.info, outcome.done
        outcome.obs = self._read(raw, info, self._none, self._none)
        if not done.any():
            return
        final = next((info[key] for key in _FINAL_OBS if info.get(key) is not None), None)
        one_by_one = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        has_final = done & (final is not None)
        if one_by_one:
            has_final[done] = [final[row] is not None for row in np.flatnonzero(done)]  # type: ignore[index]
        if (done & ~outcome.terminated & ~has_final).any():
            raise InterfaceError(
                f"{self.name} resets within the step, and gave no final observation for an episode that it cut.\n"
                'Put the observations from before the reset in info["final_obs"], since learning bootstraps from them.'
            )
        # Nothing is learnt from a terminal observation, so if that is missing, the next episode's first observation can
        # replace it.
        last = _rows(outcome.obs, done)
        if has_final.any():
            rows: Any = final
            if one_by_one:
                given = self._codec.rows([rows[row] for row in np.flatnonzero(has_final)])
            else:
                given = _rows(self._codec.batch(final, self.count), has_final)
            for name, part in given.items():
                last[name][has_final[done]] = part
        outcome.last_info = final_info if isinstance(final_info := info.get("final_info"), Mapping) else info
        masks = None if outcome.last_info is info else outcome.last_info.get(MASK)
        masks = None if masks is None else as_numpy(masks)[done]
        outcome.last_obs = self._codec.checked(last, masks, outcome.terminated[done], done[done])

    def _reset_those_done(self, outcome: Outcome, raw: Any, cut: np.ndarray) -> None:
        obs = outcome.obs = self._read(raw, outcome.info, outcome.terminated, outcome.done)
        cut = cut & ~outcome.done
        if not (done := outcome.done | cut).any():
            return
        raw, info = self._reset(self._options | {"reset_mask": self._convert(done.copy())})
        new = self._read(raw, info, ~done, ~done)
        if not self._has_kept_others(obs, new, ~done):
            if not cut.any():
                raise InterfaceError(
                    f"{self.name} was asked to reset some of its copies, and the others' observations have changed too."
                    '\nObey options["reset_mask"] in `reset`, and give the other copies\' observations as they were.'
                )
            # The simulator has reset all copies, so we truncate them all. That is no error here, because its own
            # episodes may always end together.
            cut, done = ~outcome.done, ~self._none
        outcome.last_obs, outcome.last_info, outcome.was_cut = _rows(obs, done), outcome.info, cut
        outcome.truncated, outcome.done = outcome.truncated | cut, done
        for name, part in obs.items():
            part[done] = new[name][done]

    def _has_kept_others(self, before: Observation, after: Observation, others: np.ndarray) -> bool:  # [B] bool
        # Gymnasium's own vectors obey `reset_mask`, although a wrapper may add noise to the observations.
        if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return True
        numbers = [name for name, part in before.items() if name != MASK and part.dtype != object]
        return all(
            np.allclose(after[name][others], before[name][others], atol=1e-4, equal_nan=True) for name in numbers
        )

    def _broken_mask(self, error: MaskError) -> RunError:
        return InterfaceError(
            f"the environment {self.name} has a wrong action mask at step {self._steps:,} of a copy: {error}"
        )


def close(env: VectorEnv) -> None:
    try:
        with contextlib.suppress(SystemExit):  # as scripts made with pygame do when they close
            env.close()
    finally:
        with contextlib.suppress(AttributeError):
            env.closed = True  # otherwise garbage collection would close it again, with no time limit


def _rows(obs: Observation, rows: np.ndarray) -> Observation:
    return {name: part[rows] for name, part in obs.items()}


def _as_mode(declared: Any, name: str) -> AutoresetMode:
    try:
        return AutoresetMode(declared or AutoresetMode.NEXT_STEP)
    except ValueError as error:
        raise InterfaceError(
            f"{name} declares {declared!r} as its autoreset_mode.\nUse a member of gymnasium.vector.AutoresetMode."
        ) from error
