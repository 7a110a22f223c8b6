"""What is checked of a Minari dataset before a run learns from it."""

import json
from pathlib import Path

import minari
import numpy as np
import pytest
from builders import gym_env, make_job
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from running import train

import rlpipe
from rlpipe.sources.dataset import check_demonstrations

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")
PICTURE = spaces.Box(0, 255, (32, 32, 3), np.uint8)


@pytest.fixture(autouse=True)
def _own_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def record(observations, **options):
    ends = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(observations=observations, actions=np.array([1, 0]), rewards=[1.0, 1], **ends)
    return minari.create_dataset_from_buffers("shown-v0", [episode], **options)


def warnings_about(env):
    job, warnings = make_job(env=env, replay={"demonstrations": "shown-v0"}), []
    check_demonstrations(job.config, job.spec, warnings.append)
    return warnings


def check_pictures(levels, **options):
    frames = np.random.default_rng(0).integers(levels, size=(3, *PICTURE.shape), dtype=np.uint8)
    both = {"observation_space": spaces.Dict(camera=PICTURE), "action_space": spaces.Discrete(2)}
    record({"camera": frames}, **both, **options)
    return warnings_about(gym_env("builders:AnySpaces-v0", **both))


def test_pictures_that_minari_stored_as_jpeg_get_one_warning():
    (warning,) = check_pictures(256)
    assert "stores obs['camera'] as JPEG" in warning and "jpeg_encoding=False" in warning


def test_a_grid_of_codes_that_jpeg_has_destroyed_is_refused():
    with pytest.raises(rlpipe.ConfigError, match=r"obs\['camera'\] as JPEG, which has destroyed it.*\nRecord it with"):
        check_pictures(11)


def test_the_same_grid_without_jpeg_passes_in_silence():
    assert check_pictures(11, jpeg_encoding=False) == []


def test_a_dataset_of_another_environment_with_the_same_spaces_gets_a_warning():
    record(np.zeros((3, 4), np.float32), env="CartPole-v1")
    assert warnings_about(gym_env("CartPole-v1")) == []
    (warning,) = warnings_about(gym_env("builders:CartPole-v0"))
    assert "recorded in CartPole-v1" in warning


def test_demonstrations_too_large_for_memory_are_refused_before_they_are_read():
    path = Path(record(np.zeros((3, 4), np.float32), env="CartPole-v1").storage.data_path, "metadata.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total_steps": 10**12}))
    path.with_name("main_data.hdf5").write_text("not to be read")
    message = r"^replay.demonstrations=shown-v0, with 1,000,000,000,00\d rows, needs \d+,\d{3}\.\d GB.*\nUse a dataset"
    with pytest.raises(rlpipe.ConfigError, match=message):
        train("replay.demonstrations=shown-v0")
