"""Following a job gives each line once, and does not fetch the old ones again."""

import asyncio
from pathlib import Path

import pytest

from rlpipe.config.compose import compose
from rlpipe.launch import lifecycle, tail
from rlpipe.launch.plan import Plan
from rlpipe.launch.shell import Shell


def target_of(name):
    settings = compose([f"cluster={name}"])[0]["launch"]
    plan = Plan(name="trial-1", settings=settings, groups=[], run_dir="run", arguments=[], work_dir=".")
    return lifecycle.open_target(plan, Path())


@pytest.mark.parametrize(("pause_s", "streams"), [(0, 2), (1e9, 1)])
def test_a_stream_that_breaks_is_opened_again_after_a_pause(pause_s, streams, monkeypatch):
    monkeypatch.setattr(tail, "_LISTEN_S", 0.01)
    monkeypatch.setattr(tail, "_FIRST_PAUSE_S", pause_s)
    lines, opened, fetched = ["a\n", "é\n"], [], []

    async def stream():
        opened.append(True)
        for line in lines:
            yield line
        if len(opened) == 1:
            raise ConnectionResetError
        await asyncio.Event().wait()

    follower = tail.Tail(stream, lambda: fetched.append(True) or "".join(lines))
    text = follower.read(ended=False)
    lines.append("c\n")
    text += "".join(follower.read(ended=False) for _ in range(5))
    lines.append("d")
    assert text + follower.read(ended=True) == "a\né\nc\nd"
    assert (len(opened), len(fetched)) == (streams, 2)  # at the break, and at the end


def test_slurms_log_is_read_from_where_it_was_left():
    target, log = target_of("slurm"), Path("job.log")
    assert target.new_output(ended=False) == ""
    log.write_bytes("one\né".encode()[:-1])
    assert target.new_output(ended=False) == "one\n"
    log.write_bytes("ONE\né!".encode())
    assert target.new_output(ended=True) == "é!"


def test_a_pods_log_is_asked_for_from_the_last_line(monkeypatch):
    first, second, third = (f"2026-01-02T03:04:05.{n}00000000Z" for n in (1, 2, 3))
    answers = [
        f"{first} a b\n{second} \n",
        "unable to retrieve container logs\n",
        f"{first} a b\n{second} \n{third} c\n",
    ]
    asked = []
    monkeypatch.setattr(Shell, "ask", lambda shell, words: asked.append(words[-1]) or answers.pop(0))
    target = target_of("kubernetes")
    assert [target.new_output(ended=False) for _ in range(3)] == ["a b\n\n", "", "c\n"]
    assert asked == ["--timestamps", *[f"--since-time={second}"] * 2]
