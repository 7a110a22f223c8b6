import pytest
from builders import make_job

from rlpipe.spec import resources


def cluster(**settings):
    return make_job().config.cluster.model_copy(update={"runtime": "ray", "num_threads_per_learner": 1} | settings)


@pytest.mark.parametrize(("learner", "runner", "devices"), [(0, 0, 0), (0.25, 0.25, 1), (0.6, 0, 2), (0.6, 0.4, 2)])
def test_a_fraction_of_a_gpu_lies_on_one_device(learner, runner, devices):
    shares = {"num_gpus_per_learner": learner, "num_gpus_per_env_runner": runner}
    assert resources.num_gpus(cluster(num_learners=2, num_env_runners=2, **shares)) == devices


@pytest.mark.parametrize(("learner", "runner", "devices"), [(0, 0, 0), (1, 0, 1), (0, 1, 1), (1, 1, 1)])
def test_inline_workers_share_one_gpu(learner, runner, devices):
    shares = {"num_gpus_per_learner": learner, "num_gpus_per_env_runner": runner}
    assert resources.num_gpus(cluster(runtime="inline", num_env_runners=3, **shares)) == devices


def test_one_machine_shares_out_its_cpus():
    bundles = resources.reservations(cluster(num_env_runners=2), {"CPU": 2}, share=2)
    assert bundles == [{"CPU": 0.2}] * 5


@pytest.mark.parametrize(("gpus", "bundle"), [(1, {"GPU": 1, "learner_CPU": 1}), (0, {"CPU": 1})])
def test_a_learner_with_a_gpu_asks_for_the_cpus_that_are_kept_for_it(gpus, bundle):
    run = cluster(address="auto", num_gpus_per_learner=gpus)
    assert resources.reservations(run, {"learner_CPU": 1}, share=2)[1:] == [bundle, {"CPU": 1}, {"CPU": 1}]


def test_a_cluster_must_hold_the_learners_with_their_servers_the_evaluator_and_the_fewest_runners():
    run = cluster(address="auto", num_learners=2, num_env_runners=8, inference="central")
    assert [bundle.get("CPU") for bundle in resources.reservations(run, {})] == [None, 2, 2, 1]
    assert resources.shortfall(run, {"CPU": 7}) is None
    assert "needs 7 CPUs" in resources.shortfall(run, {"CPU": 6})
    assert resources.trials_on_cluster(run, {"CPU": 38}) == 2
