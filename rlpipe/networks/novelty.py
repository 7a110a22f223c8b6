"""How new an observation is: to the whole run, and to its own episode."""

import numpy as np
import torch
from torch import Tensor, nn

from rlpipe.core.config import NetworkConfig
from rlpipe.core.spec import EnvSpec
from rlpipe.networks.custom import make_network

EMBEDDING_SIZE = 32
_REMEMBERED = 256  # distinct observations of an episode
_SAME = 1e-3  # of the mean squared distance; nearer embeddings count as one


class RandomDistillation(nn.Module):
    """RND (Burda et al., 2018): a predictor of a fixed random network errs most where it has trained least."""

    def __init__(self, spec: EnvSpec, config: NetworkConfig) -> None:
        super().__init__()
        self.random, self.predictor = (
            nn.Sequential(encoder := make_network(spec, config), nn.Linear(encoder.size, EMBEDDING_SIZE))
            for _ in range(2)
        )
        self.random.requires_grad_(False)

    def forward(self, obs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:  # [N, ...] -> [N, D], [N]
        """The random embedding, and the predictor's mean squared error."""
        with torch.no_grad():
            embedding = self.random(obs)
        return embedding, (self.predictor(obs) - embedding).square().mean(-1)


class EpisodicMemory:
    """The embeddings that each of B environments has met in its episode (after Badia et al., 2020)."""

    def __init__(self, num_envs: int, size: int = EMBEDDING_SIZE, capacity: int = _REMEMBERED) -> None:
        self._seen = np.zeros((num_envs, capacity, size), np.float32)
        self._count = np.zeros(num_envs, np.int64)

    def visit(self, embedding: np.ndarray, first: np.ndarray) -> np.ndarray:  # [B, D], [B] bool -> [B]
        """The novelty: 0 for one that the episode has seen, and near 1 for one that is far from all those."""
        self._count[first] = 0
        offsets = self._seen[:, : max(1, self._count.max())] - embedding[:, None]
        distance = np.einsum("bmd,bmd->bm", offsets, offsets)  # squared
        is_used = np.arange(distance.shape[1]) < self._count[:, None]
        nearest = distance.min(1, initial=np.inf, where=is_used)
        radius = _SAME * distance.sum(1, where=is_used) / np.maximum(1, is_used.sum(1)) + np.finfo(np.float32).tiny
        novelty = 1 - radius / (nearest + radius)
        (new,) = np.nonzero(novelty > 0.5)
        self._seen[new, self._count[new] % self._seen.shape[1]] = embedding[new]
        self._count[new] += 1
        return novelty
