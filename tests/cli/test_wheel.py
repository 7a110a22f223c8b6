import os
import shutil
import subprocess
import sys
from pathlib import Path

from running import SMALL, summary_of

ROOT = Path(__file__).parents[2]


def test_a_wheel_built_from_the_sdist_trains_outside_the_checkout():
    Path("source").mkdir()
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    for name in ("rlpipe", "conf", "launchers"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", "source"], check=True)
    (wheel,) = Path("dist").glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target=site", wheel], check=True
    )

    def files(folder, below=""):
        found = [path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        return {Path(below, path.relative_to(folder)) for path in found}

    in_checkout = files(ROOT / "rlpipe") | files(ROOT / "conf", "conf") | files(ROOT / "launchers", "launchers")
    assert files(Path("site/rlpipe")) == in_checkout
    env = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    where = subprocess.check_output([sys.executable, "-c", "import rlpipe.conf as c; print(c.__file__)"], env=env)
    assert Path(where.decode().strip()).is_relative_to(Path.cwd())
    subprocess.run(["site/bin/rlpipe", "cluster=inline", "logger=none", "run_dir=run", *SMALL], env=env, check=True)
    assert summary_of("run")["status"] == "finished"
