"""The copy at a URL. A `file://` URL takes the same way as a bucket's."""

import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from running import SMALL, rows_of

import rlpipe
from rlpipe.store import mirror, remote
from rlpipe.store.buckets import LOCK, Store
from rlpipe.store.uploads import WriteBehind


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.binary(max_size=25), min_size=1, max_size=4), min_size=1, max_size=4), st.data())
def test_a_growing_file_reads_back_whole_and_costs_only_its_new_blocks(tmp_path_factory, monkeypatch, lives, data):
    root, written, write = tmp_path_factory.mktemp("mirror"), [], Store.write
    url, file = f"file://{root}/bucket", root / "run" / "metrics.jsonl"
    file.parent.mkdir()
    Store(url).write(LOCK, b"token")
    with monkeypatch.context() as patch:
        patch.setattr(mirror, "_BLOCK_BYTES", 8)
        patch.setattr(Store, "write", lambda self, name, data: written.append(len(data)) or write(self, name, data))
        for pieces in lives:
            copy = mirror.Mirror(file.parent, url, "token")
            for piece in pieces:
                with file.open("ab") as end:
                    end.write(piece)
                written.clear()
                copy._sync()
                assert sum(written) < len(piece) + 8
                remote.download(url, root / "read")
                assert (root / "read" / file.name).read_bytes() == file.read_bytes()
            copy.finish(joins_blocks := data.draw(st.booleans()))
            if joins_blocks:
                assert Store(url).names() == [LOCK, file.name] and Store(url).read(file.name) == file.read_bytes()


def test_training_goes_on_while_the_bucket_does_not_answer(monkeypatch, capsys):
    url, answers, writing = f"file://{Path.cwd()}/bucket", threading.Event(), Store._writing

    def slow(self, name):
        assert name == LOCK or "bucket" not in self._root or "outputs" in self._root or answers.wait(60)
        return writing(self, name)

    class Later(rlpipe.Callback):
        def on_evaluation(self, run, evaluation):
            if evaluation.env_steps >= 1000 and not answers.is_set():
                assert Store(url).names() == [LOCK]
                answers.set()

    monkeypatch.setattr(Store, "_writing", slow)
    often = ["evaluation.every_env_steps=500", "checkpoint.every_s=0.001"]
    result = rlpipe.train([*SMALL, "cluster=inline", "logger=none", f"run_dir={url}", *often], callbacks=[Later()])
    assert "still being uploaded" in capsys.readouterr().err and rows_of("bucket") == rows_of(result.run_dir)
    assert len(list(Path("bucket/checkpoints").glob("state-*"))) == 2
    assert rlpipe.resume(url, ["stop.env_steps=1600"], quiet=True).metrics["replay/size"] >= 1600


def test_an_upload_that_failed_is_told_of_and_sent_again():
    Path("bucket").write_text("in the way")
    store = WriteBehind(f"file://{Path.cwd()}/bucket")
    store.write("a", b"1")
    with pytest.raises(OSError):
        store.settle(patient=True)
    Path("bucket").unlink()
    store.settle(patient=True)
    assert store.read("a") == b"1"
