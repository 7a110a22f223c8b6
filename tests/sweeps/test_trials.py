"""Handing out a sweep's trials."""

import errno

from running import SMALL

from rlpipe.store.folder import RunFolder
from rlpipe.sweeps.folder import SweepFolder
from rlpipe.sweeps.grammar import read
from rlpipe.sweeps.jobs import Jobs
from rlpipe.sweeps.trials import SweepTrials


def test_a_sweep_waits_for_room_on_the_disk_before_it_fails_a_trial(monkeypatch):
    sweep = read([*SMALL, "cluster=inline", "logger=none", "seed=0,1"], None, None)
    folder, refusals, open_folder = SweepFolder("sweep"), [errno.ENOSPC], RunFolder.open

    def full_at_first(self, config):
        if refusals:
            raise OSError(refusals.pop(), "No space left")
        open_folder(self, config)

    monkeypatch.setattr(RunFolder, "open", full_at_first)
    with folder.held():
        trials = SweepTrials(sweep, folder, Jobs(sweep))
        path, _ = trials.start_next()
        trials.abandon("enough")
    assert path.name == "seed=0" and not refusals
