"""Small runs on a GPU, real or simulated, and what went wrong in them."""

import contextlib
import functools
import traceback
import warnings
from unittest import mock

import torch

from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.learning.loop import LearnerLoop
from rlpipe.runtime.inline import InlineRunners
from rlpipe.spec.lineup import SOLE

ONE_GPU = {"num_gpus_per_learner": 1, "num_gpus_per_env_runner": 1}
SEQUENCES = ["algorithm.sequence_length=4", "algorithm.burn_in=1", "algorithm.overlap=2", "algorithm.core_size=8"]
_SMALL = [f"cluster.{key}={value}" for key, value in ONE_GPU.items()]
_SMALL += ["cluster=inline", "cluster.num_envs_per_env_runner=4", "cluster.rollout_fragment_length=4"]
_SMALL += ["network.hidden=[8]", "network.head_hidden=[]", "algorithm.batch_size=8", "cluster.fit_to_env=false"]
_SMALL_REPLAY = ["replay.capacity=1000", "replay.learning_starts=32", "replay.samples_per_insert=4"]
_ON_POLICY = {"algorithm=ppo", "algorithm=a2c", "algorithm=impala"}
_FILES = {}  # so that each of conf/ is read once
_EAGER_UPDATES, _UPDATES = 2, 7  # the third is recorded, and the fifth and the seventh are not checked against the code
# These may wait. They fit the scales to the data, now and then or once in each on-policy round.
_BETWEEN_UPDATES = {"fit", "_prepare"}


@functools.cache
def small_job(*overrides):
    """From the defaults in conf/, so that the path that is tested is the one that users take."""
    replay = _SMALL_REPLAY if _ON_POLICY.isdisjoint(overrides) else []
    composed = compose([*_SMALL, *replay, "logger=none", *overrides], files=_FILES)
    return prepare(*composed, print, on_this_machine=False)


@contextlib.contextmanager
def waits(but_in=frozenset()):
    """Gives a list of the lines that make the host wait for the GPU, apart from those under the functions `but_in`."""
    lines = []

    def note(message, category, filename, lineno, *_):
        if "called a synchronizing" in str(message) and but_in.isdisjoint(f.name for f in traceback.extract_stack()):
            lines.append(f"{filename}:{lineno}")

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lines
        finally:
            torch.cuda.set_sync_debug_mode("default")


def faults_of_a_run(job):
    """Act, take in fragments, learn and publish weights, all on the GPU. A tensor on the wrong device raises."""
    loop, faults, replayed_alone = LearnerLoop(job, InlineRunners(job)), [], []
    trainee = loop.trainees[SOLE]
    insert, update, submit = trainee.insert, trainee.update, trainee.updates.submit

    def watched_insert(fragment):
        with waits() as lines:
            insert(fragment)
        faults.extend(f"taking in a fragment waits at {line}" for line in lines)

    def watched_draw(*arguments):
        """One draw may feed several updates."""
        with waits({"watched_update", *_BETWEEN_UPDATES}) as lines:
            trained = update(*arguments)
        faults.extend(f"drawing a batch or writing its priorities waits at {line}" for line in lines)
        if trainee.updates.count >= _UPDATES:
            raise _Enough
        return trained

    def watched_update(*arguments):
        with calls(torch.cuda.CUDAGraph, "replay") as replay, calls(torch.Tensor, "backward") as backward:
            with waits(_BETWEEN_UPDATES) as lines:
                rated = submit(*arguments)
            if not replay.called and trainee.updates.count > _EAGER_UPDATES:
                faults.append("an update has no graph")
            if not backward.called:  # recording a graph waits, and so does checking it
                replayed_alone.append(trainee.updates.count)
                faults.extend(f"an update waits at {line}" for line in lines)
        return rated

    trainee.insert, trainee.update, trainee.updates.submit = watched_insert, watched_draw, watched_update
    with contextlib.suppress(_Enough):
        loop.advance(torch.inf)
    trainee.flush()
    if not replayed_alone:
        faults.append("every update runs the Python code")
    return list(dict.fromkeys(faults + trainee.tally.warnings))


class _Enough(Exception):
    pass


def calls(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))
