import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlpipe.cli.commands.launch import main
from rlpipe.runtime.ray import connect, shipping
from rlpipe.spec.errors import ConfigError

TRAVELS = {"simulator_code.py", "maps/maze.txt", "maps/keep.log", "pkg/outputs/__init__.py", "weights.bin"}
NAMED = ["key.pem", "infra/terraform.tfstate", "infra/terraform.tfstate.backup", ".env", "demo.gif", "account.json"]
NAMED += ["notes.log", "maps/private.txt", "scratch.txt"]
CLUTTER = ["outputs/a.txt", "old/metrics.jsonl", ".venv/pyvenv.cfg", "__pycache__/a.pyc"]


def write(name, text="", size=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("w") as file:
        file.write(text)
        file.truncate(size)


def shipped_by_an_existing_cluster(scratch):
    job = SimpleNamespace(config=SimpleNamespace(work_dir=str(Path.cwd()), run_dir=str(Path("run").absolute())))
    return Path(connect._runtime_env(job, scratch)["working_dir"])


def shipped_by_the_launcher(scratch):
    main(["--dry-run", f"--out={scratch}", "cluster=aws"])
    (scratch / "code/rlpipe-job.json").unlink()
    return scratch / "code"


@pytest.mark.parametrize("is_repository", [False, True])
@pytest.mark.parametrize("ship", [shipped_by_an_existing_cluster, shipped_by_the_launcher])
def test_credentials_stay_behind_and_all_that_a_job_might_miss_is_named(ship, is_repository, tmp_path_factory, capsys):
    for name in [*TRAVELS, *NAMED, *CLUTTER]:
        write(name)
    write("weights.bin", size=11_000_000)
    write("account.json", '{"private_key": "-----BEGIN PRIVATE KEY-----\\nabc"}')
    write(".gitignore", "*.log\n")
    write("maps/.gitignore", "private.txt\n!keep.log\n")
    write(".rayignore", "scratch.txt\n")
    if is_repository:
        subprocess.run(["git", "init", "--quiet"], check=True)
    copy = ship(tmp_path_factory.mktemp("copy"))
    assert {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_file()} == TRAVELS
    said = "".join(capsys.readouterr())
    assert [name for name in NAMED if name not in said] == []
    assert [name for name in (".venv/,", "__pycache__", "old/", ".gitignore") if name in said] == []


def test_a_nested_repository_keeps_its_own_ignored_files():
    for name in ("sim/sim.py", "sim/licence.txt"):
        write(name)
    write("sim/.gitignore", "licence.txt\n")
    for folder in (".", "sim"):
        subprocess.run(["git", "init", "--quiet", folder], check=True)
    assert list(shipping.select(Path.cwd()).sizes) == [Path("sim/sim.py")]


def test_past_the_limit_the_largest_files_stay_and_the_launcher_refuses(tmp_path_factory, capsys):
    write("simulator_code.py")
    write("small.bin", size=1000)
    write("data/huge.bin", size=shipping.MOST_BYTES)
    copy = shipped_by_an_existing_cluster(tmp_path_factory.mktemp("copy"))
    assert {path.name for path in copy.rglob("*")} == {"simulator_code.py", "small.bin"}
    assert "data/huge.bin (to stay within 100 MB)" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"launch.exclude=\[data\]"):
        shipped_by_the_launcher(tmp_path_factory.mktemp("out"))
