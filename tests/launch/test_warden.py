"""A cloud's head ends by itself, and the launcher follows it without SSH. The bucket here is a folder."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlpipe.config.compose import compose
from rlpipe.launch import bulletin, cloud, lifecycle, warden
from rlpipe.launch.bulletin import Bulletin
from rlpipe.launch.jobs import FORGOTTEN
from rlpipe.launch.plan import Plan
from rlpipe.launch.rescue import store_results
from rlpipe.launch.target import State
from rlpipe.spec.errors import RunError
from rlpipe.store import remote
from rlpipe.store.buckets import LOCK, Store
from rlpipe.store.locks import locked

RUNNING, SILENT = State("running"), State("unknown", "no answer")
RUN = {"config.yaml": "c", "metrics.jsonl": "1\n2\n", "checkpoints/state-2": "new", "summary.json": "s"}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    for module, name in ((warden, "_POLL_S"), (warden, "_POST_S"), (cloud, "_POLL_S"), (lifecycle, "_POLL_S")):
        monkeypatch.setattr(module, name, 0.001)


@pytest.fixture
def url():
    return f"file://{Path('bucket').absolute()}"


def fill(folder, files):
    for name, text in files.items():
        Store(folder).write(name, text.encode())


def held(folder):
    return {name: Path(folder, name).read_text() for name in Store(folder).names() if not name.startswith(".")}


def watch(url, *states):
    """Runs a warden over a script of states, of which the last one stays. Returns how often it stopped the job."""
    left, stops = list(states), []

    def state():
        now = left.pop(0) if len(left) > 1 else left[0]
        return now() if callable(now) else now

    plan = SimpleNamespace(run_dir=url)
    jobs = SimpleNamespace(plan=plan, job_id="j", state=state, log=lambda: "output", stop=lambda: stops.append(1))
    warden.Warden(jobs, Path("head")).watch()
    return len(stops)


@pytest.mark.parametrize("ending", [State("finished", "", 0), State("failed", "exit status 1", 1), State("lost")])
def test_whatever_the_ending_the_results_and_the_output_are_stored(ending, url):
    fill("head", RUN)
    fill("bucket", {"config.yaml": "c", "metrics.jsonl": "1\n", "checkpoints/state-1": "old"})
    watch(url, SILENT, FORGOTTEN, RUNNING, SILENT, RUNNING, ending)
    assert held("bucket") == RUN | {"checkpoints/state-1": "old"}
    assert (Bulletin(url, "j").report().state, Bulletin(url, "j").log()) == (ending, "output")


def test_the_head_stays_for_as_long_as_the_bucket_refuses(url, monkeypatch):
    fill("head", RUN)
    upload, seen = Store.upload, []

    def refusing(store, name, path):
        if len(seen) < 5:
            seen.append(Bulletin(url, "j").report().state)
            raise OSError("access denied")
        upload(store, name, path)

    monkeypatch.setattr(Store, "upload", refusing)
    watch(url, RUNNING, State("failed"))
    assert seen == [RUNNING] * 5
    assert held("bucket") == RUN


def test_a_head_that_never_gets_a_job_ends(url, monkeypatch):
    monkeypatch.setattr(warden, "_SUBMIT_S", 0.05)
    watch(url, FORGOTTEN)
    assert Bulletin(url, "j").report().state == State("lost", "no job was submitted")


def test_a_job_that_outlives_rays_api_is_left_to_finish(url, monkeypatch):
    monkeypatch.setattr(warden, "_SILENCE_S", -1)
    fill("head", {"config.yaml": "c"})
    (job := locked(Path("head", LOCK))).__enter__()

    def finish():
        fill("head", RUN)
        job.__exit__(None, None, None)
        return SILENT

    watch(url, RUNNING, SILENT, SILENT, SILENT, finish, SILENT)
    assert held("bucket") == RUN


def test_the_head_stops_the_job_when_the_bucket_says_so(url):
    assert watch(url, RUNNING, State("finished")) == 0
    assert watch(url, RUNNING, lambda: Bulletin(url, "j").ask_to_stop() or RUNNING, State("stopped")) == 1


def test_a_sweeps_trials_are_stored_and_one_that_went_further_elsewhere_is_left_alone(url):
    further = RUN | {"metrics.jsonl": "1\n2\n", "metrics.jsonl.blocks/4": "3\n", "summary.json": "later"}
    fill("head", {"sweep.json": "old", "report.html": "r"})
    fill("bucket", {"sweep.json": "new"})
    fill("head/a", RUN)
    fill("head/b", RUN)
    fill("bucket/a", {"metrics.jsonl": "1", "metrics.jsonl.blocks/1": "\n"})
    fill("bucket/b", further)
    store_results(Path("head"), url)
    remote.download(f"{url}/a", Path("fetched"))
    assert (held("fetched"), held("bucket/b")) == (RUN, further)
    assert (held("bucket")["sweep.json"], held("bucket")["report.html"]) == ("new", "r")


@pytest.fixture
def afar(url, monkeypatch):
    """A cluster that is up, from an address that its firewall does not admit."""
    settings = compose(["cluster=aws"])[0]["launch"]
    target = lifecycle.open_target(
        Plan(name="trial-1", settings=settings, groups=[], run_dir=url, arguments=[], work_dir="."), Path()
    )
    Path("job-id").write_text("j")
    monkeypatch.setattr(target, "exists", lambda: True)
    monkeypatch.setattr(target, "head_is_up", lambda: True)
    monkeypatch.setattr(target, "_ray", lambda *words: [shutil.which("false")])
    return target


def test_without_ssh_the_launcher_follows_the_job_to_its_end(afar, url, monkeypatch, capsys):
    board, reports = Bulletin(url, "j"), [RUNNING, RUNNING, State("finished")]
    monkeypatch.setattr(lifecycle, "_SILENCE_S", -1)
    monkeypatch.setattr(afar, "exists", lambda: board.post(reports.pop(0)) or True)
    board.post_log("all of it\n")
    assert lifecycle.follow(afar).phase == "finished"
    printed = capsys.readouterr().out
    assert "job: running (as the head reports through the bucket" in printed
    assert "all of it\njob: finished" in printed


def test_without_ssh_the_job_is_asked_to_save_and_the_launcher_waits_for_it(afar, url, monkeypatch):
    (board := Bulletin(url, "j")).post(RUNNING)
    afar.stop()
    assert board.is_asked_to_stop()
    monkeypatch.setattr(cloud, "_STORE_S", 0.01)
    with pytest.raises(RunError, match="not yet stored"):
        afar.await_results()
    board.post(State("stopped"))
    afar.await_results()


def test_a_head_is_lost_only_if_it_has_gone_or_neither_answers_nor_reports(afar, url, monkeypatch):
    def offline():
        raise RunError("AWS: could not connect")

    Bulletin(url, "j").post(RUNNING)
    with monkeypatch.context() as patch:
        patch.setattr(afar, "head_is_up", lambda: False)
        assert afar.state() == State("lost", "the head has gone")
    monkeypatch.setattr(bulletin, "time", SimpleNamespace(time=lambda: time.time() + 601))
    assert afar.state().phase == "lost"
    afar.await_results()  # there is nothing to wait for
    monkeypatch.setattr(afar, "head_is_up", offline)
    assert afar.state().phase == "unknown"
