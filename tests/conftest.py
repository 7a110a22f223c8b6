import os

import pytest
import torch

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _apart_from_the_user(tmp_path, tmp_path_factory, monkeypatch):
    """No test finds the user's wandb key or Ray settings, or writes into their home or checkout."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "RAY_")) or name == "NETRC":
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.chdir(tmp_path)
