"""`make docs`: writes reference.md from the docstrings of the public names."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rlpipe
from rlpipe.algorithms.base import Algorithm, BaseAlgorithm

PAGE = Path(__file__).with_name("reference.md")
HEAD = """# Reference

<!-- Written by `make docs`, from the docstrings. -->

These are the public classes and functions, all under `rlpipe`. The [tutorial](tutorial.md), [Python](python.md) and
[Extending](extending.md) show them in use. In shapes, B or N counts environments or items, T rows in time, A discrete
actions, D the numbers of a continuous action, and S the floats of a recurrent state."""
GROUPS = {
    "Training": "train resume Result Score Trainable ConfigError RunError",
    "Acting": "load_policy Policy export_onnx Collector",
    "Callbacks": "Callback Run Evaluation",
    "Networks": "Network make_network Core EnvSpec",
    "Algorithms": "OffPolicy OnPolicy Offline ApexDQN R2D2 Agent57 ApexDPG SAC PPO A2C IMPALA BC IQL "
    "Inputs Decision Loss Column",
    "Batches": "Transitions Sequences Steps Rollouts",
    "Replay": "HindsightView",
}
# A class that is not here shows all of its own public methods. The others of these are for the plumbing.
METHODS = {
    "Algorithm": "make_module decide explore loss extra_columns learning_reward take_in "
    "make_optimizer make_optimizers make_scheduler update_target",
    "OffPolicy": "first_priorities",
    "OnPolicy": "annotate",
    "Offline": "merit",
    "R2D2": "unroll q_values td_loss",
    "Core": "forward",
    "HindsightView": "choose",
    **dict.fromkeys(
        f"ApexDQN Agent57 ApexDPG SAC PPO A2C IMPALA BC IQL Column EnvSpec Trainable {GROUPS['Batches']}".split(), ""
    ),
}
ALIASES = {
    "A": "Tensor | np.ndarray",
    "Arrays": "dict[str, np.ndarray]",
    "M": "nn.Module",
    "Overrides": "Mapping[str, Any] | Sequence[str]",
    "RecurrentQ": "nn.Module",
    "Row": "dict[str, float | None]",
}
COLUMNS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}


def render() -> str:
    groups = {title: names.split() for title, names in GROUPS.items()}
    if unplaced := {"ops", *(name for names in groups.values() for name in names)} ^ set(rlpipe.__all__):
        raise ValueError(f"GROUPS and rlpipe.__all__ differ in {sorted(unplaced)}")
    blocks = [HEAD, "\n".join(f"- {title}: {', '.join(map(_link, names))}" for title, names in groups.items())]
    blocks[-1] += "\n- [Functions of `rlpipe.ops`](#functions-of-rlpipeops)"
    for title, names in groups.items():
        blocks.append(f"## {title}")
        if title == "Algorithms":
            blocks += ["### Every algorithm", *_prose(BaseAlgorithm)[1:], *_methods(Algorithm, "algorithm")]
        for name in names:
            blocks += _entry(name, getattr(rlpipe, name))
    blocks.append("## Functions of `rlpipe.ops`")
    for name in rlpipe.ops.__all__:
        blocks += _entry(name, getattr(rlpipe.ops, name))
    return "\n\n".join(blocks) + "\n"


def _link(name: str) -> str:
    return f"[`{name}`](#{name.lower()})"


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if inspect.isfunction(thing):
        yield _signature(name, thing)
    elif name == "Collector":  # rlpipe builds the other classes that have an `__init__`
        yield _signature(name, thing.__init__).replace(" -> None", "")
    elif "__dataclass_fields__" in vars(thing):
        yield _code(name, [ast.unparse(line) for line in _source(thing).body if isinstance(line, ast.AnnAssign)])
    yield from _prose(thing)
    if inspect.isclass(thing):
        ours = [kind.__name__ for kind in thing.__mro__[1:] if kind.__module__.startswith("rlpipe.")]
        if parents := [each for each in ours if each in rlpipe.__all__]:
            yield f"It extends {_link(parents[0])}."
        yield from _methods(thing, name)


def _methods(kind: type, owner: str) -> Iterator[str]:
    own = [name for name, value in vars(kind).items() if inspect.isfunction(value) or isinstance(value, property)]
    for name in METHODS.get(kind.__name__, " ".join(name for name in own if name[0] != "_")).split():
        method = getattr(kind, name)
        yield f"#### `{owner}.{name}`"
        if not isinstance(method, property):
            yield _signature(name, method)
        yield from _prose(method)


def _source(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _signature(name: str, function: Any) -> str:
    source = _source(function)
    arguments = [each.replace("=", " = ", 1) for each in re.split(r", (?![^\[]*\])", ast.unparse(source.args))]
    return _code(name, [each for each in arguments if each != "self"], f" -> {ast.unparse(source.returns)}")


def _code(name: str, arguments: list[str], tail: str = "") -> str:
    def plain(code: str) -> str:
        code = code.replace("field(default_factory=dict)", "{}").replace("'", '"')
        return re.sub(r"\w+", lambda word: ALIASES.get(word[0], word[0]), code)

    arguments, tail = [plain(each) for each in arguments], plain(tail)
    line = f"{name}({', '.join(arguments)}){tail}"
    if len(line) > 100:
        line = "\n".join([f"{name}(", *(f"    {each}," for each in arguments), f"){tail}"])
    return f"```python\n{line}\n```"


def _prose(thing: Any) -> list[str]:
    """A Google-style docstring's paragraphs, with its sections as tables."""
    # Not inspect.getdoc, which inherits. A dataclass without a docstring is given its signature for one.
    text = inspect.cleandoc(thing.__doc__ or "")
    if not text or (inspect.isclass(thing) and not ast.get_docstring(_source(thing))):
        raise ValueError(f"{thing!r} is public, and has no docstring")
    blocks = []
    for paragraph in re.sub(r"docs/(\S+\.md)", r"[\1](\1)", text).split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title in COLUMNS:
            entries = [" ".join(each.split()).partition(": ") for each in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            rows = [f"| `{name}` | " + meaning.replace("|", r"\|") + " |" for name, _, meaning in entries]
            paragraph = "\n".join([f"| {COLUMNS[title]} | Meaning |", "|---|---|", *rows])
        elif title == "Returns":
            paragraph = f"**Returns:** {' '.join(body.split())}"
        blocks.append(paragraph)
    return blocks


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
