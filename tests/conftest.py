import gc
import os
import sys

import pytest
import torch

from rlpipe.config import compose

torch.set_num_threads(1)

_PACKAGED_FILES = {}
_make_loader = compose.make_loader


def _make_loader_that_shares_files(config_dir, files=None, *others):
    """Parsing conf/ takes a tenth of a second, so this process does it once. A test's own folder is read anew."""
    return _make_loader(config_dir, _PACKAGED_FILES if config_dir is None else files, *others)


compose.make_loader = _make_loader_that_shares_files


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that have such tests, since a GPU's machine may lack what the others need."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the objects of the imported libraries


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, or the simulated one")
        kind = "simulated" if "simulated_gpu.patches" in sys.modules else "real"
        if marker.kwargs.get("only", kind) != kind:
            pytest.skip(f"needs a {marker.kwargs['only']} GPU")


@pytest.fixture(autouse=True)
def _apart_from_the_user(tmp_path, tmp_path_factory, monkeypatch):
    """No test finds the user's wandb key or Ray settings, or writes into their home or checkout."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "RAY_")) or name == "NETRC":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `rlpipe` in this process. Returns the exit status, the output and the errors."""
    from rlpipe.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rlpipe", *arguments])
        try:
            main()
        except SystemExit as exit:
            return exit.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
