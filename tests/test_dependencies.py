"""What rlpipe imports is declared, so that it does not vanish when another package stops needing it."""

import ast
import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NOT_FOR_USERS = ("dev", "bench")
DISTRIBUTIONS = {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "hydra": "hydra-core",
    "pydantic_core": "pydantic",  # which pins its exact version
    "yaml": "pyyaml",
}


def normal(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def imports_of(path):
    """Top-level names, of the imports inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared():
    extras = [lines for name, lines in PROJECT["optional-dependencies"].items() if name not in NOT_FOR_USERS]
    declared = {normal(re.match(r"[\w.-]+", line)[0]) for lines in [PROJECT["dependencies"], *extras] for line in lines}
    imported = {name: path for path in (ROOT / "rlpipe").rglob("*.py") for name in imports_of(path)}
    outside = imported.keys() - sys.stdlib_module_names - {"rlpipe"}
    assert "torch" in outside
    assert not {name: imported[name] for name in outside if normal(DISTRIBUTIONS.get(name, name)) not in declared}


def test_the_readme_names_the_pythons_that_the_package_allows():
    first, beyond = map(int, re.fullmatch(r">=3\.(\d+),<3\.(\d+)", PROJECT["requires-python"]).groups())
    assert f"Python 3.{first} to 3.{beyond - 1}" in (ROOT / "README.md").read_text()
