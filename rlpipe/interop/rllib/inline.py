"""An RLlib baseline in the calling process."""

import contextlib
from typing import Any

from rlpipe.compat.ray_local import local_ray
from rlpipe.interop.rllib.workers import make_loop, refuse_calls
from rlpipe.runtime.inline import InlineWorkers
from rlpipe.spec import resources


class InlineBaseline(InlineWorkers):
    def call_envs(self, calls: str) -> None:
        refuse_calls(calls)

    def _build_loop(self) -> tuple[Any, int]:
        # RLlib needs Ray's object store even here.
        self._cleanup.enter_context(local_ray(1, resources.num_gpus(self._job.config.cluster)))
        loop = self._cleanup.enter_context(contextlib.closing(make_loop(self._job)))
        return loop, len(loop.build())
