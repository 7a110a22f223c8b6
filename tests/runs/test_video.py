"""`rlpipe eval --video`, and the recorder that films a live run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import psutil
import pytest
from PIL import Image
from running import alive, train, wait_until

import rlpipe
from rlpipe.cli.commands.eval import main
from rlpipe.runtime.loggers.recorder import Recorder
from rlpipe.sources.opening import open_source
from rlpipe.sources.render import as_picture
from rlpipe.spec.env_config import AtariProtocol, EnvConfig
from rlpipe.spec.lineup import SOLE

CARTPOLE = Path(__file__).parent.parent / "data" / "format-1" / "r2d2"


def frames_of(path):
    video, frames = cv2.VideoCapture(str(path)), []
    while (frame := video.read()[1]) is not None:
        frames.append(frame)
    return frames


def evaluate(capfd, *arguments):
    capfd.readouterr()
    main([*map(str, arguments), "--episodes", "1", "--json"])
    output = capfd.readouterr()
    assert output.err == ""
    return json.loads(output.out)


@pytest.mark.parametrize("name", ["clips/été 1.webm", "clip.MP4", "clip.gif"])
def test_eval_records_every_step_of_an_episode(name, capfd):
    video = evaluate(capfd, CARTPOLE, "--video", name)["video"]
    frames = frames_of(name)
    assert video["whole"] and video["return"] == video["length"] >= len(frames) - 1
    assert len(frames) == video["length"] + 1 or name.endswith(".gif")  # which merges frames that are alike
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 100  # the pole has moved
    assert [path for path in Path().rglob("*") if path.is_file()] == [Path(name)]


@pytest.mark.parametrize(("env", "size"), [("atari", (320, 420)), ("minatar", (320, 320))])
def test_eval_records_games_in_colour(env, size, capfd):
    short = ["stop.env_steps=10", "replay.capacity=1000", "evaluation.max_episode_steps=20", "evaluation.episodes=1"]
    run_dir = train(f"env={env}", "env.game=freeway", "network=small_cnn", *short).run_dir
    video = evaluate(capfd, run_dir, "--video", "clip.gif")["video"]
    assert (video["length"], video["whole"]) == (20, False)
    with Image.open("clip.gif") as image:
        assert image.size == size and np.ptp(np.array(image.convert("RGB")), axis=-1).max() > 30


def test_the_atari_picture_shows_the_game_that_the_policy_sees():
    protocol = {"sticky_actions": 0.25, "noop_max": 30, "full_action_space": False, "fire_on_reset": True}
    protocol = AtariProtocol(**protocol, max_frames=108_000, frame_skip=4, frame_stack=4)
    source = open_source(EnvConfig(kind="atari", game="pong", protocol=protocol), 1, renders=True)
    source.reset(3)
    for action in np.random.default_rng(0).integers(6, size=(150, 1)):
        (turns,) = source.step({SOLE: action}).turns
        grey = cv2.cvtColor(as_picture(source.picture()), cv2.COLOR_RGB2GRAY)
        shown, seen = cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA), turns.obs["obs"][0, ..., -1]
        assert np.abs(shown.astype(int) - seen).max() < 40  # a ball in the wrong place gives 149
    source.close()


@pytest.mark.parametrize(
    ("name", "message"), [("clip.avi", "ends in .webm, .mp4 or .gif"), ("file/clip.webm", "cannot write file/clip")]
)
def test_a_file_that_cannot_be_written_is_named(name, message):
    Path("file").touch()
    with pytest.raises(rlpipe.ConfigError, match=message):
        main([str(CARTPOLE), "--video", name])


def test_an_environment_that_cannot_render_is_named_by_eval_and_given_up_by_the_recorder():
    run_dir = train("env=gym", "env.id=tiny_envs:Corridor-v0", "stop.env_steps=10").run_dir
    with pytest.raises(rlpipe.ConfigError, match="Corridor-v0 cannot render"):
        main([str(run_dir), "--video", "clip.webm"])
    recorder = Recorder(run_dir)
    wait_until(lambda: recorder.poll(1e6) or not recorder._renders)
    assert recorder.finish() is None and not (run_dir / "videos").exists()


@pytest.mark.slow
def test_a_live_run_is_filmed_once_for_each_best_policy():
    recorder, videos = Recorder(Path(shutil.copytree(CARTPOLE, "run"))), []
    assert recorder.poll(5) is None and recorder._child is None
    wait_until(lambda: videos.append(recorder.poll(200)) or videos[-1])
    assert videos[-1] == Path("run/videos/936.webm") and len(frames_of(videos[-1])) > 5
    assert recorder.poll(1e6) is None and recorder._child is None


def test_the_recorder_has_a_low_priority_and_dies_with_a_killed_trial():
    shutil.copytree(CARTPOLE, "run")
    script = "import pathlib, rlpipe.runtime.loggers.recorder as r; "
    script += "x = r.Recorder(pathlib.Path('run')); x.poll(1e6); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trial:
        trial.stdout.readline()
        (child,) = psutil.Process(trial.pid).children()
        assert child.nice() >= 10
        trial.kill()
    wait_until(lambda: not alive([child]))
    assert not list(Path("run").glob("videos/*"))  # it did not just finish
