"""What waits for room on the disk."""

import errno

import pytest
from builders import make_job

from rlpipe.store.saver import Saver


def test_a_file_that_does_not_fit_holds_back_no_other_and_a_broken_one_is_not_tried_again():
    warnings, written, full = [], [], [True]
    saver = Saver(make_job(run_dir="run"), warnings.append)

    def large():
        if full:
            raise OSError(errno.ENOSPC, "No space left")
        written.append("large")

    saver.write("large", large)
    saver._retry_at = 0
    saver.write("small", lambda: written.append("small"))
    assert written == ["small"] and "No space left" in warnings[0]
    full.clear()
    saver._retry_at = 0
    with pytest.raises(ZeroDivisionError):
        saver.write("broken", lambda: 1 / 0)
    saver.flush()
    assert written == ["small", "large"]
