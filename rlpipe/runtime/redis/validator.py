"""Checks fragments from Redis, and rejects any that would crash the learner or corrupt its replay."""

import numpy as np

from rlpipe.acting.agent import Agent
from rlpipe.algorithms.base import Algorithm
from rlpipe.algorithms.modules import algorithm_of
from rlpipe.runtime.redis import wire
from rlpipe.runtime.redis.wire import Malformed
from rlpipe.spec.fragment import NO_ITEM, Arrays, Fragment
from rlpipe.spec.job import Job
from rlpipe.spec.lineup import SOLE, prefix_of
from rlpipe.spec.metrics import Tally
from rlpipe.spec.spaces import BoxActions

_MOST_METRICS = 1000
_TRIAL_ROWS, _TRIAL_ENVS = 2, 3


class Validator:
    def __init__(self, job: Job) -> None:
        self._most_bytes = job.config.transport.max_message_bytes
        self._layouts = {policy: _Layout(job.for_policy(policy)) for policy in job.specs}
        shares = {policy: job.lineup.size(policy) / job.lineup.size() for policy in job.specs}
        self.most_envs = min(int(layout.most_envs / shares[policy]) for policy, layout in self._layouts.items())

    def fragment_in(self, head: wire.Head, entry: wire.Entry) -> Fragment | None:
        """The message's fragment, or None for a heartbeat or a goodbye. Raises Malformed if the message is invalid."""
        if wire.size_of(entry) > self._most_bytes:
            raise Malformed("it is larger than transport.max_message_bytes")
        if entry.keys() != ({b"head", b"arrays"} if head.label else {b"head"}):
            raise Malformed("it has other fields than its head says")
        if (label := head.label) is None:
            return None
        if (layout := self._layouts.get(label.policy)) is None:
            raise Malformed("the run has no such policy")
        layout.check_arrays(arrays := wire.unpack_arrays(entry[b"arrays"]))
        version = label.weights.version if label.version is None else label.version
        fragment = Fragment.of(
            arrays, runner=head.runner, offset=label.offset, version=version, tally=label.tally, policy=label.policy
        )
        layout.check_values(fragment)
        _check_tally(fragment.tally, tuple(f"{prefix_of(policy)}env_runners/" for policy in (SOLE, *self._layouts)))
        return fragment

    def check(self, fragment: Fragment) -> None:
        """Raise Malformed if the learner would drop it."""
        self._layouts[fragment.policy].check_arrays(fragment.arrays())
        self._layouts[fragment.policy].check_values(fragment)


class _Layout:
    """The arrays, types and shapes that one policy's fragments must have."""

    def __init__(self, job: Job) -> None:
        config, self._spec = job.config, job.spec
        self._length, self._most_bytes = config.cluster.rollout_fragment_length, config.transport.max_message_bytes
        self._unbounded = {f"obs:{part.name}" for part in job.spec.parts if part.may_be_infinite}
        self._model = _blank_fragment(algorithm_of(job)).arrays()
        self._off_policy = config.replay.enabled
        row_bytes = sum(array[0, 0].nbytes for name, array in self._model.items() if name != "item_state")
        self.most_envs = self._most_bytes // (self._length * row_bytes)
        if self._off_policy:
            shard = config.replay.capacity // config.cluster.num_learners
            self.most_envs = min(self.most_envs, shard // self._length)

    def check_arrays(self, arrays: Arrays) -> None:
        if arrays.keys() != self._model.keys():
            raise Malformed("it has other arrays than the algorithm needs")
        width = arrays["final"].size // self._length
        if not 1 <= width <= self.most_envs:
            raise Malformed("it is empty, or too large for the learner")
        for name, model in self._model.items():
            if name == "item_state":
                shape = (np.count_nonzero(arrays["priority"] != NO_ITEM), *model.shape[1:])
            else:
                shape = (self._length, width, *model.shape[2:])
            if (arrays[name].dtype, arrays[name].shape) != (model.dtype, shape):
                raise Malformed(f"its {name} has the wrong type or shape")
            if name in self._unbounded:
                if np.isnan(arrays[name]).any():
                    raise Malformed(f"its {name} is NaN")
            elif model.dtype.kind == "f" and not np.isfinite(arrays[name]).all():
                raise Malformed(f"its {name} is NaN or infinite")
            if model.dtype.kind == "b" and arrays[name].view(np.uint8).max() > 1:
                raise Malformed(f"its {name} is neither true nor false")

    def check_values(self, fragment: Fragment) -> None:
        actions, action = self._spec.actions, fragment.action
        chosen = action.reshape(*fragment.final.shape, -1)[..., : len(actions.choices)]
        outside = bool(((chosen < 0) | (chosen >= actions.choices)).any())
        if isinstance(actions, BoxActions):  # on-policy actions are kept as they were drawn, before clipping
            outside = self._off_policy and actions.bounded and np.abs(action).max() > 1
        if outside:
            raise Malformed("an action lies outside the action space")
        for part in self._spec.parts:
            obs = fragment.obs[part.name]
            if part.kind == "discrete" and ((obs < part.shift) | (obs >= np.add(part.shift, part.sizes))).any():
                raise Malformed("an observation lies outside its space")
        if ((fragment.priority < 0) & (fragment.priority != NO_ITEM)).any():
            raise Malformed("a priority is negative")
        if (fragment.first[1:] != fragment.final[:-1]).any():
            raise Malformed("its episodes do not start where others end")


def _check_tally(tally: Tally, prefixes: tuple[str, ...]) -> None:
    names = [*tally.sums, *tally.counts]
    if len(names) > _MOST_METRICS or not all(name.startswith(prefixes) for name in names):
        raise Malformed("it reports metrics that are not a runner's")
    counts = [tally.episodes, *tally.lengths, *tally.counts.values()]
    if len(tally.returns) != len(tally.lengths) or not all(0 <= count < 2**53 for count in counts):
        raise Malformed("its counts of episodes are impossible")
    if not np.isfinite(tally.returns).all():
        raise Malformed("a return is NaN or infinite")


def _blank_fragment(algorithm: Algorithm) -> Fragment:
    """A fragment made from blank observations. It shows which arrays the algorithm needs, including custom columns."""
    agent, postprocessor, parts = Agent(algorithm, _TRIAL_ENVS), algorithm.make_postprocessor(), algorithm.spec.parts
    obs = {part.name: part.blank(_TRIAL_ENVS) for part in parts}
    action, notes = algorithm.explore(agent.decide(obs), np.linspace(0, 1, _TRIAL_ENVS), np.random.default_rng(0))
    no = np.zeros(_TRIAL_ENVS, bool)
    row = {"action": action, "reward": algorithm.learning_reward(no.astype(np.float32)), "terminated": no, "final": no}
    more = {"episode_step": no.astype(np.int64)} | ({"state": agent.state.numpy()} if postprocessor.needs_state else {})

    def repeated(arrays: Arrays) -> Arrays:  # [B, ...] -> [T, B, ...]
        return {name: np.stack([array] * _TRIAL_ROWS) for name, array in arrays.items()}

    fields = postprocessor.postprocess(agent.module, repeated(notes | row | more), lambda: agent.peek(obs).value)
    sent = obs if postprocessor.whole_stacks else {part.name: part.newest(obs[part.name]) for part in parts}
    fields["notes"] = repeated({n: c.zeros(_TRIAL_ENVS) for n, c in algorithm.extra_columns().items()}) | fields.get(
        "notes", {}
    )
    fields |= repeated(row | {"first": no})
    return Fragment(runner=0, offset=0, version=0, obs=repeated(sent), **fields)
