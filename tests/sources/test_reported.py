"""Environments and datasets as people really write them, in single copies, batched simulators and games alike."""

import itertools
from pathlib import Path

import lamps
import minari
import numpy as np
import pytest
import torch
import yaml
from builders import gym_env, make_experiment, make_job, make_source, network_config
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from minari.data_collector import EpisodeBuffer
from PIL import Image
from running import train
from stepping import reset, spec_of

import rlpipe
from rlpipe.acting.check import check
from rlpipe.acting.driver import Driver, Observer
from rlpipe.acting.players import RandomPlayer
from rlpipe.cli.commands.eval import main as evaluate
from rlpipe.cli.commands.export import main as export
from rlpipe.config.compose import compose
from rlpipe.config.preflight import prepare
from rlpipe.learning.readings import Readings
from rlpipe.networks.encoder import Encoder
from rlpipe.networks.scaling import Standardised
from rlpipe.sources.dataset import demonstrations
from rlpipe.sources.faults import InterfaceError
from rlpipe.sources.opening import open_source
from rlpipe.spec.group import Group
from rlpipe.store.checkpoints import load_checkpoint

RETURN = "evaluation/episode_return_mean"
QUICK = "algorithm.gamma=0", "algorithm.lr=1e-2", "+env.max_restarts=0"
every_form = pytest.mark.parametrize("form", ["single", "batch", "game"])


def env_of(form, name, **kwargs):
    if form == "single":
        return {"kind": "gym", "id": None, "_target_": f"lamps.{name}", "kwargs": kwargs, "max_restarts": 0}
    kind, target = ("gym", "lamps.Batch") if form == "batch" else ("pettingzoo", "lamps.Pair")
    return {"kind": kind, "id": None, "_target_": target, "kwargs": {"of": name} | kwargs, "max_restarts": 0}


def overrides_of(form, name):
    if form == "single":
        return "env=gym", f"env._target_=lamps.{name}"
    group, target = ("gym", "Batch") if form == "batch" else ("pettingzoo", "Pair")
    return f"env={group}", f"env._target_=lamps.{target}", f"+env.kwargs.of={name}"


def prepared(*overrides):
    warnings = []
    return prepare(*compose(["cluster=inline", "logger=none", *overrides]), warnings.append), warnings


class Seen(Observer):
    def __init__(self):
        self.turns, self.ended = [], []

    def observe(self, step):
        self.turns += step.turns
        self.ended += [] if step.ended is None else [step.ended]


def played(source, episodes=None):
    """Thirteen steps at random, within the mask."""
    seen = Seen()
    list(itertools.islice(Driver(source, RandomPlayer(source, np.random.default_rng(0)), [seen]).play(0, episodes), 14))
    return seen


def own_return(policy, env):
    """That of an episode in which `act` gets just what the environment gives."""
    (obs, info), total = env.reset(seed=0), 0
    for _ in range(5):
        obs, reward, _, _, info = env.step(policy.act(obs, action_mask=info.get("action_mask")))
        total += reward
    return total


@pytest.mark.parametrize(
    ("form", "name", "cause"),
    [
        ("single", "same_object", "the same object"),
        ("single", "SharedWorld", "its copies interfere"),
        ("single", "OneRig", "a second copy does not open"),
        ("batch", "SharedWorld", "its copies interfere"),
        ("game", "SharedWorld", "its copies interfere"),
    ],
)
def test_copies_that_are_not_independent_become_one(form, name, cause):
    job, warnings = prepared(*overrides_of(form, name))
    assert job.config.env.max_copies == 1 and cause in warnings[0]


@pytest.mark.parametrize("name", ["GlobalGenerators", "Unseeded", "Drifts", "Ages", "SecondCrashes"])
def test_copies_that_only_look_alike_are_not_taken_for_interfering(name):
    assert check(make_experiment(env=env_of("single", name)).env, 60, tries_two=True).only_one is None


@pytest.mark.parametrize(
    "overrides",
    [
        "OneRig env.max_copies=1 cluster=local",
        pytest.param("SharedWorld", marks=pytest.mark.slow),
        pytest.param("same_object", marks=pytest.mark.slow),
        pytest.param("OneRig cluster=local", marks=pytest.mark.slow),
        pytest.param("OneRig +env.kwargs.rigs=3 env.max_copies=3", marks=pytest.mark.slow),
        pytest.param("OneRig +env.kwargs.rigs=3 env.max_copies=3 cluster=local", marks=pytest.mark.slow),
    ],
)
def test_a_run_keeps_to_the_copies_that_it_can_have_and_learns(overrides):
    result = train("env=gym", *f"env._target_=lamps.{overrides}".split(), *QUICK, "stop.env_steps=800")
    assert result.metrics[RETURN] == 5 and result.metrics["env_runners/episode_len_mean"] == 5


@every_form
def test_every_copy_gets_its_own_arguments_and_every_reset_its_options(form):
    popping = env_of(form, "PopsConfig", config={"rounds": 5})
    for env in [popping] * (form == "single") + [env_of(form, "ResetOptions") | {"reset_options": {"rounds": 5}}]:
        assert {length for ended in played(make_source(env, 2)).ended for length in ended.length} == {5}


def test_the_saved_config_keeps_what_a_constructor_pops():
    result = train(*overrides_of("single", "PopsConfig"), "+env.kwargs.config.rounds=5", "stop.env_steps=50")
    assert yaml.safe_load((result.run_dir / "config.yaml").read_text())["env"]["kwargs"] == {"config": {"rounds": 5}}
    assert load_checkpoint(result.run_dir).config["env"]["kwargs"] == {"config": {"rounds": 5}}


def test_an_environment_with_no_render_mode_is_filmed():
    run_dir = train(*overrides_of("single", "JustPaints"), "stop.env_steps=10").run_dir
    evaluate([str(run_dir), "--episodes=1", "--video", "film.gif"])
    with Image.open("film.gif") as film:
        assert film.n_frames > 1 and sorted(film.convert("RGB").getpixel((0, 0))) == [0, 0, 255]


@pytest.mark.parametrize("form", ["single", "game"])
def test_a_sources_bounds_hold_those_of_all_its_copies(form):
    ((space, _),) = make_source(env_of(form, "OwnBounds"), 3).spaces.values()
    assert space == Box(0, 30, (3,))


def test_a_saved_policy_cuts_no_value_either():
    (part,) = spec_of(make_source(env_of("single", "Shows", space=Box(0, 255, (2,), np.uint8), value=None))).parts
    assert part.encode([1.0, 255.0]).tolist() == [[1, 255]]
    with pytest.raises(ValueError, match="takes whole numbers of uint8, and got 0.5"):
        part.encode([1, 0.5])


def test_copies_with_their_own_bounds_train_in_silence_and_resume_when_the_bounds_have_moved(capsys):
    result = train(*overrides_of("single", "OwnBounds"), *QUICK, "stop.env_steps=800")
    assert result.metrics[RETURN] == 5 and not capsys.readouterr().err
    resumed = rlpipe.resume(result.run_dir, ["env.kwargs.least=11", "stop.env_steps=1000"], quiet=True)
    assert resumed.metrics[RETURN] == 5 and load_checkpoint(result.run_dir, "latest").spec.parts[0].shift == (5,) * 3


@every_form
@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (Box(0, 9, (2,), np.int32), [1.0, 2.0], [1.0, 2.5]),
        (Box(0, 255, (2,), np.uint8), [1, 255], [1, 256]),
        (MultiBinary(2), [0.0, 1.0], [0, -1]),
        (MultiDiscrete([3, 3]), [0.0, 2.0], [0, 1.5]),
    ],
    ids=str,
)
def test_whole_numbers_may_come_in_any_type_and_no_value_is_cut(form, space, good, bad):
    assert (
        reset(make_source(env_of(form, "Shows", space=space, value=np.array(good)), 2)).obs["obs"][0].tolist() == good
    )
    with pytest.raises(InterfaceError, match=f"with the value {bad[1]}.\nExpected values that"):
        reset(make_source(env_of(form, "Shows", space=space, value=np.array(bad)), 2))


@every_form
def test_tensors_are_read_as_arrays_are(form):
    settings = {"info_keys": ["cost"], "action_mask": "info"}
    seen = played(make_source(env_of(form, "Tensors") | settings, 2, keeps_raw=True), episodes=2)
    plain = played(make_source(env_of(form, "Lamps"), 2), episodes=2)
    assert [turns.obs["obs"].tolist() for turns in seen.turns] == [turns.obs["obs"].tolist() for turns in plain.turns]
    assert seen.turns[1].obs["action_mask"][0].tolist() == [1, 1, 0] and seen.turns[1].info["cost"][1][0] == 0.5
    (ended,) = seen.ended
    assert ended.length.tolist() == [5, 5] and ended.succeeded.all() and 0 < ended.returns.max() <= 5


@every_form
def test_a_terminal_observation_may_be_undefined_and_one_that_is_bootstrapped_from_may_not(form):
    turns = played(make_source(env_of(form, "BlowsUp"), 2)).turns
    assert sum(each.terminated.any() for each in turns) == 2
    assert all((each.obs["obs/speed"] == 1000.5).all() and each.obs["obs/room"].max() < 3 for each in turns)
    with pytest.raises(rlpipe.RunError, match=r"\(obs/speed\) that is NaN"):
        played(make_source(env_of(form, "BlowsUp", is_cut=True), 2))


def test_a_copy_that_has_ended_on_nan_may_wait_for_the_others():
    source = make_source(env_of("single", "BlowsUp"), 2)
    source.own_env.rounds = 2
    assert [ended.length.tolist() for ended in played(source, episodes=2).ended] == [[2], [5]]


@every_form
def test_infinity_passes_where_the_space_has_no_bound_on_that_side(form):
    space = Box(0, np.inf, (1,))
    assert reset(make_source(env_of(form, "Shows", space=space, value=np.float32([np.inf])), 2)).obs["obs"][0] == np.inf
    with pytest.raises(rlpipe.RunError, match="NaN or infinite"):
        reset(make_source(env_of(form, "Shows", space=space, value=np.float32([-np.inf])), 2))


def test_infinite_readings_do_not_move_the_scale_of_finite_ones_and_no_encoder_passes_them_on():
    spec = spec_of(make_source(env_of("single", "OpenDoor")))
    readings = Readings(spec.parts[0], [scaler := Standardised(spec.parts[0])], Group())
    rows = np.float32([[1, 1, np.inf], [3, 3, np.inf], [np.inf, 1, np.inf], [np.inf, 3, np.inf]] * 16)
    readings.observe(rows[:, None])
    assert readings.fit() is None
    assert scaler(torch.from_numpy(rows[:3])).tolist() == [[-1, -1, 10], [1, 1, 10], [10, -1, 10]]
    assert Encoder(spec, network_config(normalize=False))({"obs": torch.from_numpy(rows)}).isfinite().all()


@pytest.mark.parametrize(
    "algorithm", ["apex_dqn", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ppo", "r2d2", "agent57"))]
)
def test_infinite_readings_are_learnt_from(algorithm, capsys):
    steps = ["algorithm.sequence_length=4", "stop.env_steps=4000"] if algorithm in ("r2d2", "agent57") else []
    quick = QUICK[algorithm == "agent57" :]
    result = train(*overrides_of("single", "OpenDoor"), f"algorithm={algorithm}", *quick, *steps)
    assert result.metrics[RETURN] == 5 and not capsys.readouterr().err
    assert rlpipe.load_policy(result.run_dir, "latest").act(np.float32([2, np.inf, 3])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("normalize", ["true", "false"])
def test_the_onnx_file_acts_alike_on_infinite_readings(normalize):
    onnxruntime = pytest.importorskip("onnxruntime")
    run_dir = train(*overrides_of("single", "OpenDoor"), *QUICK, f"network.normalize={normalize}").run_dir
    export([str(run_dir), "--format", "onnx", "--out", "door.onnx", "--checkpoint", "latest"])
    obs, policy = np.where(lamps.LAMPS, np.inf, 2).astype(np.float32), rlpipe.load_policy(run_dir, "latest")
    action, value = onnxruntime.InferenceSession("door.onnx").run(None, {"obs": obs})
    assert action.tolist() == policy.act(obs).tolist() == [0, 1, 2]
    assert value == pytest.approx(policy.last_value, abs=1e-4)


@every_form
@pytest.mark.parametrize("name", ["DictMask", "TupleMask", "DictMaskInInfo", "TupleMaskInInfo"])
def test_a_mask_may_have_the_form_of_the_actions(form, name):
    source = make_source(env_of(form, name) | {"action_mask": "info" if "Info" in name else "auto"}, 2)
    masks = [spec_of(source).mask_in(turns.obs)[0].tolist() for turns in played(source).turns[:2]]
    assert masks == [[1, 1, 1, 1, 0], [1, 1, 1, 0, 1]]


@every_form
@pytest.mark.parametrize("name", ["MaskBesideSpace", "MaskLeftOutOfDict"])
def test_a_mask_that_the_space_leaves_out_is_found_and_obeyed(form, name):
    job, warnings = prepared(*overrides_of(form, name))
    turns = played(open_source(job.config.env, 2)).turns
    assert job.spec.mask_in(turns[-1].obs)[0].tolist() == [1, 1, 1, 0] and not warnings


@pytest.mark.parametrize(
    ("form", "name", "settings"),
    [
        ("single", "DictMask", "algorithm=apex_dqn"),
        ("game", "MaskBesideSpace", "algorithm=apex_dqn"),
        pytest.param("single", "DictMask", "algorithm=ppo", marks=pytest.mark.slow),
        pytest.param("single", "TupleMaskInInfo", "env.action_mask=info", marks=pytest.mark.slow),
        pytest.param("single", "MaskBesideSpace", "algorithm=ppo", marks=pytest.mark.slow),
    ],
)
def test_a_masked_run_learns_and_its_policy_takes_what_the_environment_gives(form, name, settings, capsys):
    result = train(*overrides_of(form, name), settings, *QUICK)
    assert own_return(rlpipe.load_policy(result.run_dir, "latest"), getattr(lamps, name)()) == 5
    assert not capsys.readouterr().err


def demonstrated(monkeypatch, theirs, ours, **episode):
    """The one episode of a dataset with their spaces, as a run with ours reads it."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    ends = {"rewards": [1.0, 2], "terminations": [False, True], "truncations": [False, False]}
    names = "observation_space", "action_space"
    minari.create_dataset_from_buffers(
        "d-v0", [EpisodeBuffer(**ends | episode)], **dict(zip(names, theirs, strict=True))
    )
    env = gym_env("builders:AnySpaces-v0", **dict(zip(names, ours, strict=True)))
    job = make_job(env=env, replay={"demonstrations": "d-v0"})
    return next(demonstrations(job.config, job.spec))


@pytest.mark.filterwarnings("ignore::UserWarning")
class TestDatasets:
    SPACES = Box(0, np.inf, (1,)), Discrete(3)
    EPISODE = {"observations": np.float32([[1], [2], [3]]), "actions": np.array([0, 2])}

    def test_columns_are_read_as_rows(self, monkeypatch):
        columns = {"rewards": np.array([[1.0], [2]]), "terminations": np.array([[False], [True]])}
        episode = demonstrated(
            monkeypatch, self.SPACES, self.SPACES, **self.EPISODE | columns | {"actions": np.array([[0], [2]])}
        )
        assert (episode.reward.tolist(), episode.action.tolist(), episode.terminated) == ([1, 2], [0, 2], True)

    def test_number_types_may_differ_from_the_environments(self, monkeypatch):
        wide, narrow = ([Dict(x=Box(-0.1, 0.1, (1,), dtype))] * 2 for dtype in (np.float64, np.float32))
        numbers = np.array([[0.05], [-0.1], [0]])
        episode = demonstrated(monkeypatch, wide, narrow, observations={"x": numbers}, actions={"x": numbers[:2]})
        assert episode.action.ravel() == pytest.approx([0.5, -1]) and episode.obs["obs/x"].dtype == np.float32

    def test_observations_may_be_what_an_environments_may(self, monkeypatch):
        seen = {"observations": np.float32([[1], [np.inf], [np.nan]])}
        episode = demonstrated(monkeypatch, self.SPACES, self.SPACES, **self.EPISODE | seen)
        assert episode.obs["obs"].ravel().tolist() == [1, np.inf, 1]

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"rewards": np.ones((2, 2))}, r"rewards of shape \[2, 2\]"),
            ({"actions": np.array([0, 1.5])}, "a fraction as a discrete action"),
            ({"observations": np.float32([[1], [np.nan], [3]])}, "NaN or infinite"),
        ],
    )
    def test_what_does_not_fit_is_refused(self, change, message, monkeypatch):
        with pytest.raises(rlpipe.ConfigError, match=f"{message}.* in episode 0"):
            demonstrated(monkeypatch, self.SPACES, self.SPACES, **self.EPISODE | change)
