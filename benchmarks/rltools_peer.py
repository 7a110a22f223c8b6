"""rltools' default SAC on HalfCheetah, in a Python environment of its own: rltools_peer.py THREADS SECONDS.

Its defaults are two layers of 64, and one update on 100 transitions for each step of one environment.
"""

import json
import os
import sys
import tempfile
import time

_CAPACITY, _WARM_UP = 200_000, 2_000  # as in rlpipe's defaults
_STEP_LIMIT = 10**9
_STEPS_AT_ONCE = 20


def rltools(threads: str, seconds: float) -> dict[str, float]:
    import gymnasium
    from rltools import SAC

    os.environ["MKL_NUM_THREADS"] = threads
    state = SAC(
        lambda: gymnasium.make("HalfCheetah-v5"),
        interface_name="mkl",
        force_blas=True,  # without MKL it is several times slower
        enable_evaluation=False,
        STEP_LIMIT=_STEP_LIMIT,
        REPLAY_BUFFER_CAP=_CAPACITY,
        N_WARMUP_STEPS=_WARM_UP,
    ).State(0)
    for _ in range(_WARM_UP + _STEPS_AT_ONCE):
        state.step()
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        for _ in range(_STEPS_AT_ONCE):
            state.step()
        steps += _STEPS_AT_ONCE
    return {"steps_per_s": steps / elapsed}  # it does not tell how many updates it has made


if __name__ == "__main__":
    tempfile.tempdir = sys.prefix  # it keeps what it has compiled under that folder
    print(json.dumps(rltools(sys.argv[1], float(sys.argv[2]))))
