"""An HDF5 file of very many small groups that all have the same members.

Minari keeps each episode in a group of its own. The HDF5 library takes about 0.4 ms to make one, even through its
low-level interface, which is 40 s for a million rows in episodes of ten. These groups differ only in some lengths and
addresses, so NumPy lays out thousands at a time. The structures and their names are those of the "HDF5 File Format
Specification", in the versions without checksums. The library reads the file, and can add to it.
"""

import math
from pathlib import Path
from struct import pack
from typing import BinaryIO, NamedTuple

import numpy as np

_NOWHERE = b"\xff" * 8  # the undefined address
_SUPERBLOCK_BYTES = 96
_GROUPS_AT_ONCE = 4096
_DATASPACE, _LINK_INFO, _DATATYPE, _FILL_VALUE, _LINK, _LAYOUT = 1, 2, 3, 5, 6, 8  # the types of header messages
_GROUP_INFO, _ATTRIBUTE, _SYMBOL_TABLE = 10, 12, 17

# A part of G records: bytes that all share, a 64-bit number for each [G], or bytes for each [G, size].
_Field = bytes | np.ndarray


class Slices(NamedTuple):
    array: np.ndarray  # [sum of lengths, ...]
    lengths: np.ndarray  # [G], how many of its rows each group gets, in turn


def write_groups(path: Path, prefix: str, datasets: dict[str, Slices], attributes: dict[str, np.ndarray]) -> None:
    """Group g is named `prefix` + g. It has its slice of each dataset, and entry g of each attribute's integers."""
    with path.open("wb") as file:
        file.seek(_SUPERBLOCK_BYTES)
        addresses = {}  # [G] each
        for name, (array, lengths) in datasets.items():
            addresses[name] = _append(file, array) + (lengths.cumsum() - lengths) * array[:1].nbytes
        groups = []
        for start in range(0, len(lengths), _GROUPS_AT_ONCE):
            some = slice(start, start + _GROUPS_AT_ONCE)
            members = {
                name: _append_each(file, _dataset(array, lengths[some], addresses[name][some]))
                for name, (array, lengths) in datasets.items()
            }
            groups.append(_append_each(file, _group(members, {key: each[some] for key, each in attributes.items()})))
        _finish(file, prefix, np.concatenate(groups))


def _dataset(array: np.ndarray, lengths: np.ndarray, addresses: np.ndarray) -> np.ndarray:  # [G, size]
    return _object_header(
        _message(_DATASPACE, pack("<BB6x", 1, array.ndim), lengths, *(pack("<Q", n) for n in array.shape[1:])),
        _message(_DATATYPE, _datatype(array.dtype)),
        _message(_FILL_VALUE, bytes([2, 2, 2, 0])),  # version 2; none is defined
        _message(_LAYOUT, bytes([3, 1]), addresses, lengths * array[:1].nbytes),  # version 3; contiguous
    )


def _group(members: dict[str, np.ndarray], attributes: dict[str, np.ndarray]) -> np.ndarray:  # [G, size]
    messages = [_message(_LINK_INFO, bytes(2), _NOWHERE, _NOWHERE), _message(_GROUP_INFO, bytes(2))]
    messages += [_message(_LINK, bytes([1, 0, len(name)]), name.encode(), at) for name, at in members.items()]
    for name, values in attributes.items():
        parts = name.encode() + b"\0", _datatype(np.dtype("<i8")), pack("<B7x", 1)  # the last is a scalar's dataspace
        padded = (part + bytes(-len(part) % 8) for part in parts)
        messages.append(_message(_ATTRIBUTE, pack("<Bx3H", 1, *map(len, parts)), *padded, values))
    return _object_header(*messages)


def _finish(file: BinaryIO, prefix: str, groups: np.ndarray) -> None:
    """Write the root group, which links to the addresses `groups` [G], and the superblock.

    The root is a heap of names, and a B-tree over them. Its nodes are so wide that one of them reaches all the leaves.
    """
    count = len(groups)
    width = (len(f"{prefix}{count}") // 8 + 1) * 8
    names = np.strings.add(prefix.encode(), np.arange(count).astype(f"S{len(str(count))}")).astype(f"S{width}")
    order = names.argsort()
    offsets = 8 + width * np.arange(count)  # in the heap, which begins with the empty name
    text = _append(file, _records(bytes(8), names[order].view(np.uint8)[None]))
    heap = _append(file, _records(b"HEAP", pack("<4x3Q", 8 + names.nbytes, 1, text)))  # 1 means no free block

    half = max(16, math.isqrt(count) // 2 + 1)  # a node has room for twice as many entries
    entries, leaves = _records(offsets, groups[order], bytes(24)), []
    for start in range(0, count, 2 * half):
        some = entries[start : start + 2 * half]
        spare = bytes((2 * half - len(some)) * entries.shape[1])
        leaves.append(_append(file, _records(b"SNOD", pack("<BxH", 1, len(some)), some.reshape(1, -1), spare)))
    last_names = offsets[np.minimum(2 * half * np.arange(1, len(leaves) + 1), count) - 1]
    children, spare = _records(np.array(leaves), last_names).reshape(1, -1), bytes(16 * (2 * half - len(leaves)))
    tree = _append(file, _records(b"TREE", pack("<2xH", len(leaves)), _NOWHERE, _NOWHERE, bytes(8), children, spare))
    root = _append(file, _object_header(_message(_SYMBOL_TABLE, pack("<2Q", tree, heap))))

    end = file.tell()
    file.seek(0)
    file.write(b"\x89HDF\r\n\x1a\n" + pack("<5xBBx2H4x", 8, 8, half, half))  # addresses and lengths have 8 bytes
    file.write(bytes(8) + _NOWHERE + pack("<Q", end) + _NOWHERE + pack("<8xQ24x", root))


def _datatype(dtype: np.dtype) -> bytes:
    import h5py

    return bytes(h5py.h5t.py_create(dtype, logical=True).encode()[2:])  # after two bytes of the library's own


def _object_header(*messages: np.ndarray) -> np.ndarray:
    size = sum(message.shape[1] for message in messages)
    return _records(pack("<BxHII4x", 1, len(messages), 1, size), *messages)  # version 1; one link leads here


def _message(kind: int, *fields: _Field) -> np.ndarray:
    body = _records(*fields)
    padding = -body.shape[1] % 8
    return _records(pack("<HH4x", kind, body.shape[1] + padding), body, bytes(padding))


def _records(*fields: _Field) -> np.ndarray:  # [G, size], or [1, size] if all share every field
    def as_bytes(field: _Field) -> np.ndarray:
        if isinstance(field, bytes):
            return np.frombuffer(field, np.uint8)[None]
        return field if field.ndim == 2 else field.astype("<i8").view(np.uint8).reshape(-1, 8)

    parts = list(map(as_bytes, fields))
    count = max(map(len, parts))
    return np.hstack([np.broadcast_to(part, (count, part.shape[1])) for part in parts])


def _append(file: BinaryIO, array: np.ndarray) -> int:
    """Returns the address at which the array now lies."""
    file.write(bytes(-file.tell() % 8))
    address = file.tell()
    file.write(np.ascontiguousarray(array).data)
    return address


def _append_each(file: BinaryIO, records: np.ndarray) -> np.ndarray:  # [G, size] -> their addresses [G]
    return _append(file, records) + records.shape[1] * np.arange(len(records))
