"""Creates an NCCL process group separate from torch's global one, which the user's code may need for itself."""

import datetime
from typing import Any

import torch.distributed as dist


def nccl_group(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    # From torch 2.15 on, the name "nccl" means a newer backend, which picks its device by the rank. This class stays
    # as "nccl-legacy", and uses the device of the tensors that it is given.
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout  # otherwise a frozen learner would block the others for ten minutes
    return dist.ProcessGroupNCCL(store, rank, size, options)
