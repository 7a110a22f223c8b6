"""The sizes of common instance types, so that a cluster can be laid out with no credentials."""

import re
from typing import NamedTuple


class Machine(NamedTuple):
    cpus: int
    gpus: int
    memory_gb: float  # in GiB, as both clouds give it


def _aws() -> dict[str, Machine]:
    def size(cpus: int) -> str:
        return {2: "large", 4: "xlarge"}.get(cpus, f"{cpus // 4}xlarge")

    up_to_96 = (2, 4, 8, 16, 32, 48, 64, 96)
    generations = {"6i": (128,), "6a": (128, 192), "7i": (192,), "7a": (128, 192)}
    machines = {
        f"{kind}{generation}.{size(cpus)}": Machine(cpus, 0, cpus * gb)
        for kind, gb in (("c", 2), ("m", 4), ("r", 8))
        for generation, more in generations.items()
        for cpus in (*up_to_96, *more)
    }
    for family, gb, sizes in (("c5", 2, (2, 4, 8, 16, 36, 48, 72, 96)), ("m5", 4, up_to_96), ("r5", 8, up_to_96)):
        machines |= {f"{family}.{size(cpus)}": Machine(cpus, 0, cpus * gb) for cpus in sizes}
    gpus_by_cpus = {4: 1, 8: 1, 16: 1, 32: 1, 64: 1, 48: 4, 96: 4, 192: 8}
    for family, gb, most in (("g4dn", 4, 64), ("g5", 4, 192), ("g6", 4, 192), ("g6e", 8, 192)):
        machines |= {f"{family}.{size(n)}": Machine(n, g, n * gb) for n, g in gpus_by_cpus.items() if n <= most}
    return machines | {"p4d.24xlarge": Machine(96, 8, 1152), "p5.48xlarge": Machine(192, 8, 2048)}


def _gcp() -> dict[str, Machine]:
    up_to_80 = (2, 4, 8, 16, 32, 48, 64, 80)
    families = {
        "e2-standard": (4, (2, 4, 8, 16, 32)),
        "c2-standard": (4, (4, 8, 16, 30, 60)),
        "c2d-standard": (4, (2, 4, 8, 16, 32, 56, 112)),
        "n2-highcpu": (1, (*up_to_80, 96)),
        "n2-standard": (4, (*up_to_80, 96, 128)),
        "n2-highmem": (8, (*up_to_80, 96)),
        "n2d-highcpu": (1, (*up_to_80, 96, 128, 224)),
        "n2d-standard": (4, (*up_to_80, 96, 128, 224)),
    }
    machines = {f"{name}-{n}": Machine(n, 0, n * gb) for name, (gb, sizes) in families.items() for n in sizes}
    gpus_by_cpus = {4: 1, 8: 1, 12: 1, 16: 1, 32: 1, 24: 2, 48: 4, 96: 8}
    machines |= {f"g2-standard-{n}": Machine(n, gpus, n * 4) for n, gpus in gpus_by_cpus.items()}
    return machines | {f"a2-highgpu-{gpus}g": Machine(12 * gpus, gpus, 85 * gpus) for gpus in (1, 2, 4, 8)}


def gcp_disk_type(machine_type: str) -> str:
    """The disk type for a machine type. We prefer pd-standard, since a new project has a small quota for the others."""
    family = re.match(r"[a-z](\d)", machine_type)
    generation = int(family[1]) if family else 1  # custom-8-32768 is an N1
    if generation > 3 or machine_type.startswith("a3-ultra"):
        return "hyperdisk-balanced"
    return "pd-balanced" if generation == 3 or machine_type.startswith("g2-") else "pd-standard"


MACHINES = {"aws": _aws(), "gcp": _gcp()}
