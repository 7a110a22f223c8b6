"""Sends a `Collector`'s policy to its workers, and keeps each worker's copy up to date."""

import copy
import io
import pickle
import random
import sys
import zlib
from typing import Any

import cloudpickle
import numpy as np

_Settings = dict[tuple[str, str], Any]  # maps (submodule's name, attribute's name) to a plain attribute's value


def is_module(policy: Any) -> bool:
    return "torch" in sys.modules and isinstance(policy, sys.modules["torch"].nn.Module)


def pack_policy(policy: Any) -> bytes:
    if is_module(policy) and any(not tensor.is_cpu for tensor in [*policy.parameters(), *policy.buffers()]):
        policy = copy.deepcopy(policy).cpu()
    _Packer(file := io.BytesIO()).dump(policy)
    return file.getvalue()


def pack_update(policy: Any) -> bytes:
    """Serialise a torch module's state dict and plain attributes, or the whole of any other callable."""
    if not is_module(policy):
        return pack_policy(policy)
    state = policy.state_dict()
    state.update({name: value.cpu() for name, value in state.items() if hasattr(value, "cpu")})
    return cloudpickle.dumps((state, _settings_of(policy)))


class PolicyCopy:
    """A worker's copy of the policy. It has its own random generators, which an update does not reset."""

    def __init__(self, packed: bytes, seed: int) -> None:
        self._seed = seed
        self._generators: dict[tuple[type, int], Any] = {}
        self.policy = self._unpack(packed)
        self._settings = _settings_of(self.policy) if is_module(self.policy) else {}  # the caller's latest values

    def update(self, packed: bytes) -> None:
        if not is_module(self.policy):
            self.policy = self._unpack(packed)
            return
        state, settings = pickle.loads(packed)
        self.policy.load_state_dict(state)
        # Set only the attributes that the caller has changed, since `forward` may keep its own counters in the others.
        for (owner, name), value in settings.items() - self._settings.items():
            setattr(self.policy.get_submodule(owner), name, value)
        self._settings = settings

    def _unpack(self, packed: bytes) -> Any:
        own_generator = self._own_generator

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, stand_in: Any) -> Any:
                return own_generator(*stand_in)

        return Unpacker(io.BytesIO(packed)).load()

    def _own_generator(self, kind: type, number: int, digest: int, device: str | None) -> Any:
        if (kind, number) not in self._generators:
            seed = int(np.random.SeedSequence([self._seed, number, digest]).generate_state(1)[0])
            if device:
                generator = kind(device).manual_seed(seed)
            else:
                generator = np.random.default_rng(seed) if kind is np.random.Generator else kind(seed)
            self._generators[kind, number] = generator
        return self._generators[kind, number]


class _Packer(cloudpickle.Pickler):
    """Pickles a policy without its random generators.

    A copied generator would draw the same numbers in every worker, and would repeat them after each update.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._numbers: dict[int, int] = {}  # maps each generator's `id` to its index, in the order found
        self._of_torch = getattr(sys.modules.get("torch"), "Generator", None)

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is self._of_torch:
            state, device = value.get_state().numpy().tobytes(), value.device.type
        elif kind is np.random.Generator or kind is np.random.RandomState or kind is random.Random:
            state, device = pickle.dumps(value), None
        else:
            return None
        # Include a digest of the generator's state, so that the seed that the user gave it still has an effect.
        return kind, self._numbers.setdefault(id(value), len(self._numbers)), zlib.crc32(state), device


def _settings_of(module: Any) -> _Settings:
    """The plain attributes, such as `epsilon`, that `state_dict` leaves out.

    `training` is excluded, so that a worker's copy stays in the mode that it began in.
    """
    return {
        (owner, name): value
        for owner, submodule in module.named_modules()
        for name, value in vars(submodule).items()
        if isinstance(value, int | float | str | np.number) and name != "training"
    }
