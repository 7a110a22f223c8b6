"""An inference server on a GPU against one on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from on_a_gpu import SEQUENCES, calls, small_job, waits

from rlpipe.acting.inference import InferenceServer
from rlpipe.algorithms.modules import fresh_weights
from rlpipe.spec.fragment import Weights
from rlpipe.spec.lineup import SOLE
from rlpipe.spec.turns import EVERY_ROW, Cue, Question

pytestmark = pytest.mark.gpu

RUNNERS, WIDTH, LENGTH = 2, 4, 4
RUNS = {
    "r2d2": SEQUENCES,
    "agent57": [*SEQUENCES, "algorithm.num_policies=2"],
    "sac": ["env=pendulum"],
    "ppo": ["algorithm.core=gru"],
}


def server_of(job, gpus):
    cluster = job.config.cluster.model_copy(update={"num_gpus_per_learner": gpus})
    server = InferenceServer(replace(job, config=job.config.model_copy(update={"cluster": cluster})))
    server.load(Weights(1, fresh_weights(job)))
    for index in range(RUNNERS):
        server.join(SOLE, index, 0, np.linspace(0, 1, WIDTH))
    return server


def questions_at(job, step):
    """Random observations and rewards. Each stream has episodes of three rows, which begin at different steps."""
    rng, (part,) = np.random.default_rng(step), job.spec.parts
    first = (step == 0) | ((step + np.arange(WIDTH)) % 3 == 0)
    cues = [
        Cue(EVERY_ROW, step, {part.name: rng.random((WIDTH, *part.shape), np.float32)}, rng.random(WIDTH), first)
        for _ in range(RUNNERS)
    ]
    return [Question(index, 0, SOLE, cue) for index, cue in enumerate(cues)]


def served(job, server):
    """The actions [T, runners, B, ...] of one fragment, and what the server adds to the first runner's rows."""
    actions = np.array([server.act(questions_at(job, step)) for step in range(LENGTH)])
    never, steps = np.zeros((LENGTH, WIDTH), bool), np.arange(LENGTH)[:, None].repeat(WIDTH, 1)
    rows = {"reward": steps.astype(np.float32), "episode_step": steps, "terminated": never, "final": never}
    fields = server.postprocess(questions_at(job, LENGTH)[0], rows | {"action": actions[:, 0]})
    return {"actions": actions} | fields.pop("notes") | {key: x for key, x in fields.items() if x is not None}


@pytest.mark.parametrize("name", RUNS)
def test_a_server_acts_and_rates_as_on_the_cpu(name):
    job = small_job(f"algorithm={name}", *RUNS[name])
    server = server_of(job, gpus=1)
    assert all(parameter.is_cuda for parameter in server._modules[SOLE].parameters())
    found, expected = served(job, server), served(job, server_of(job, gpus=0))
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, atol=1e-3, err_msg=key)


@pytest.mark.parametrize("name", RUNS)
def test_a_step_of_all_runners_waits_once_and_has_no_copy_that_blocks(name):
    job = small_job(f"algorithm={name}", *RUNS[name])
    server = server_of(job, gpus=1)
    with waits() as lines, calls(torch.cuda.Event, "synchronize") as synchronize:
        for step in range(LENGTH):
            server.act(questions_at(job, step))
    assert (lines, synchronize.call_count) == ([], LENGTH)
