import ast
import re
from pathlib import Path

import rlpipe


def private_imports(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
    return [name for name in names if re.search(r"(^|\.)_(?!_\w+__)", name) and not name.startswith("rlpipe.")]


def test_only_compat_imports_a_private_name_of_another_library():
    sample = "import a._b, c\nfrom d import __version__\ndef f():\n from e import _g"
    assert private_imports(sample) == ["a._b", "e._g"]
    root = Path(rlpipe.__file__).parent
    found = {str(path.relative_to(root)): private_imports(path.read_bytes()) for path in root.rglob("*.py")}
    assert {path: names for path, names in found.items() if names and not path.startswith("compat/")} == {}
