"""The bookkeeping of `make check-release`, with tiny parts in a repository of their own."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

RELEASE = runpy.run_path(str(Path(__file__).parents[1] / ".ci" / "release.py"))
Part = RELEASE["Part"]


def commit():
    author = ["-c", "user.name=Ada", "-c", "user.email=ada@example.com"]
    subprocess.run(["git", "add", "."], check=True)
    subprocess.run(["git", *author, "commit", "--quiet", "--allow-empty", "--message=Change"], check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True)[:7]


@pytest.fixture
def first_commit():
    subprocess.run(["git", "init", "--quiet"], check=True)
    Path(".gitignore").write_text("outputs/\n__pycache__/\n")
    return commit()


@pytest.fixture
def check(first_commit, capsys):
    def check(parts, *arguments):
        """The exit status, the parts that ran, and what is said of each part."""
        status = RELEASE["main"](arguments, parts, Path.cwd())
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        ran = [words[1].rstrip(".") for words in lines if words[0] == "Running"]
        return status, ran, {words[0]: " ".join(words[1:]) for words in lines if words[0] in parts}

    return check


def shell(**scripts):
    return {name: Part(["sh", "-c", script], is_pytest=False) for name, script in scripts.items()}


def test_a_second_call_runs_only_what_has_not_passed_and_a_new_commit_needs_all_again(check, first_commit):
    assert check(shell(a="exit 3", b="true")) == (
        1,
        ["a", "b"],
        {
            "a": f"TO DO never passed; on {first_commit}, it exited with status 3",
            "b": f"passed last passed on {first_commit}",
        },
    )
    parts = shell(a="true", b="true")
    assert check(parts)[:2] == (0, ["a"])
    assert check(parts, "--status")[:2] == (0, [])
    second = commit()
    assert check(parts, "--status") == (1, [], dict.fromkeys("ab", f"TO DO last passed on {first_commit}"))
    assert check(parts, "b") == (
        0,
        ["b"],
        {"a": f"TO DO last passed on {first_commit}", "b": f"passed last passed on {second}"},
    )


def test_a_later_try_that_fails_or_is_cut_short_cancels_a_pass(check, first_commit):
    assert check(shell(a="true"))[0] == 0
    assert check(shell(a="false"), "a")[:2] == (1, ["a"])
    assert check(shell(a="true"))[:2] == (0, ["a"])
    with pytest.raises(FileNotFoundError):
        check({"a": Part(["./absent"])}, "a")
    status, _, said = check(shell(a="true"), "--status")
    assert (status, said["a"]) == (1, f"TO DO last passed on {first_commit}; on {first_commit}, it has not finished")


def test_only_a_clean_tree_counts(check, capsys):
    assert check(shell(a="true"))[0] == 0
    status, _, said = check(shell(a="true", b="touch new.py"))
    assert status == 1 and said["a"].startswith("TO DO") and said["b"].endswith("changed while it ran")
    with pytest.raises(SystemExit, match="2"):
        check(shell(a="touch outputs/ran"), "a")
    assert "Commit or stash" in capsys.readouterr().err and not Path("outputs/ran").exists()
    Path("new.py").unlink()
    assert check(shell(a="true", b="true"))[:2] == (0, ["b"])


def test_a_skipped_or_left_out_test_is_no_pass(check, monkeypatch):
    Path("test_it.py").write_text("import pytest\ndef test_one(): pass\ndef test_two(): pytest.skip('needs a tool')\n")
    commit()
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k one")
    command = [sys.executable, "-m", "pytest"]
    status, _, said = check({"one": Part([*command, "-k", "one"]), "both": Part(command)})
    assert status == 1 and said["one"].startswith("passed")
    assert said["both"].startswith("TO DO") and said["both"].endswith("it skipped 1 of 2 tests (needs a tool)")
    assert check({"one": Part(["true"])}, "one")[2]["one"].endswith("it ran no test")  # the old report is not read


def test_an_unknown_part_is_refused(check, capsys):
    with pytest.raises(SystemExit, match="2"):
        check(shell(soak="true"), "sock")
    assert "no part sock.\nChoose from soak." in capsys.readouterr().err
