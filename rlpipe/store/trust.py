"""Decides whether a saved config may call the code, read the variables and contact the servers that it names."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rlpipe.spec.errors import ConfigError, warn
from rlpipe.spec.job import allow_imports_from
from rlpipe.spec.secrets import PLACEHOLDER
from rlpipe.spec.targets import LOCAL, Given, import_target
from rlpipe.spec.variables import REFERENCE, dotted, is_under, names_in, resolved
from rlpipe.store import inspection
from rlpipe.store.buckets import is_url
from rlpipe.store.checkpoints import load_checkpoint
from rlpipe.store.origin import Origin, was_started_in

Trust = bool | None  # True for --trust, False for --trust-nothing, and None for neither

# The keys that it takes to build a policy, to act with it, and to play it in its environment.
POLICY = ("algorithm", "network")
ACTING = (*POLICY, "evaluation.stochastic", "evaluation.epsilon")
PLAYING = (*POLICY, "env", "evaluation", "cluster.timeout_s")

_Place = tuple[Any, ...]
_ENVIRONMENTS = ("gymnasium.Env", "gymnasium.vector.VectorEnv", "pettingzoo.ParallelEnv", "pettingzoo.AECEnv")
_BASES = {
    "algorithm._target_": ("rlpipe.OffPolicy", "rlpipe.OnPolicy", "rlpipe.algorithms.base.BaseAlgorithm"),
    "algorithm.core._target_": ("rlpipe.Core",),
    "network._target_": ("rlpipe.Network",),
    "env._target_": _ENVIRONMENTS,
    "env.wrappers": _ENVIRONMENTS,
    "callbacks": ("rlpipe.Callback",),
}
# The values below these keys are passed as arguments to the code that the config names.
_ARGUMENTS = ("kwargs", "options", "reset_options", "wrappers", "callbacks", "core")
_ACTIVATIONS = ("relu", "tanh", "elu", "silu", "swish", "linear")  # RLlib may take other text for a class to import
_THIS_MACHINE = re.compile(r"auto|unix://.*|(rediss?://([^/]*@)?)?(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/\d*)?")
_HOMES = {"standard": "is part of Python's standard library", "installed": "is in an installed package"}


def admit(
    config: Mapping[str, Any],
    run_dir: str | Path | None,
    trust: Trust = None,
    keys: Collection[str] | None = None,
    vouched: Collection[str] = (),
    packages: Collection[str] = (),
) -> dict[str, Any]:
    """Check a saved config before anything that it names is imported, and make its modules importable.

    Args:
        config: The saved config, with the caller's changes.
        run_dir: The folder or URL that it was read from, if any.
        trust: True for --trust, False for --trust-nothing, and None for neither.
        keys: The dotted keys that the caller will use, by default all.
        vouched: The dotted keys that the user has set just now.
        packages: Installed modules that the user has allowed.

    Returns:
        The config, with an empty `work_dir` unless that folder is trusted too.

    Raises:
        ConfigError: The config names something that is not trusted.
    """
    origin = Origin(run_dir) if run_dir and trust is None else ()
    work_dir = str(config["work_dir"])
    # A copy still names the folder that it was copied from. If that run is the user's, so is its `work_dir`.
    original = config.get("run_dir") if run_dir else None
    keeps_folder = trusts_work_dir(work_dir, run_dir, trust) or trusts_work_dir(work_dir, original, trust)
    if trust is not False or any(_names_code(key) for key in vouched):
        allow_imports_from(str(Path.cwd()), *([work_dir] if keeps_folder and work_dir else []))
    if not trust:
        folder = Path(run_dir).expanduser().resolve() if run_dir and not is_url(run_dir) else None
        misses_work_dir = trust is None and not keeps_folder and os.path.realpath(work_dir) != str(Path.cwd())
        _Check(config, trust is False, origin, folder, vouched, packages, misses_work_dir).run(keys)
    for place, text in _texts(config):
        if PLACEHOLDER in text and (keys is None or is_under(place, keys)):
            warn(f"{dotted(place)} was removed from this shared copy as a credential, so its code gets {text!r}")
    return {**config, "work_dir": work_dir if keeps_folder else ""}


def trusts_work_dir(work_dir: str, run_dir: str | Path | None, trust: Trust) -> bool:
    """Whether a run may enter the directory that it says it was started in, and import from there."""
    if trust is None and run_dir:
        return was_started_in(work_dir, str(run_dir))
    return bool(trust)


def admit_opponent(name: str | None, trust: Trust) -> None:
    """Check the run that `evaluation.opponent` names, if it names one."""
    if name and "/" in name:
        try:
            admit(load_checkpoint(name).config, name, trust, POLICY)
        except ConfigError as error:
            raise ConfigError(f"evaluation.opponent: {error}") from error


def mark_as_own(folder: Path, *configs: Mapping[str, Any]) -> None:
    """Record that the user has started or resumed a run with these configs, so that it opens here without --trust."""
    facts = [_fact(place, text) for config in configs for place, text in _texts(config)]
    Origin(folder).add([*(f"work_dir={config['work_dir']}" for config in configs), *filter(None, facts)])


def allow_imports_for(config: Mapping[str, Any]) -> None:
    """Make the user's modules importable, for a config that `admit` has returned.

    They are looked for in the current directory, and then in the one where the run was started.
    """
    if config["work_dir"]:
        allow_imports_from(str(Path.cwd()), config["work_dir"])


@dataclass(frozen=True)
class _Check:
    config: Mapping[str, Any]
    trusts_nothing: bool
    origin: Origin | tuple[()]
    folder: Path | None  # the run's folder, which may contain modules that came with the run
    vouched: Collection[str]
    packages: Collection[str]
    misses_work_dir: bool  # the run was started in another directory, which it may not enter

    def run(self, keys: Collection[str] | None) -> None:
        texts = [(place, text) for place, text in _texts(self.config) if keys is None or is_under(place, keys)]
        texts = [(place, text) for place, text in texts if (fact := _fact(place, text)) and fact not in self.origin]
        texts = [each for each in texts if not (is_under(each[0], self.vouched) or isinstance(each[1], Given))]
        for place, text in texts:
            if REFERENCE.search(text):
                self._check_variable(place, text)
            elif _key(place) in ("cluster.address", "transport.url"):
                self._check_server(place, text)
            elif _is_code(place, text):
                self._check_code(place, text)
            elif text not in _ACTIVATIONS:
                raise self._refusal(place, text, "RLlib may take for a class to import")
        if self.misses_work_dir:
            self._check_paths(keys)
        # This check imports modules, so it runs only after all the others have passed.
        for place, text in texts:
            if _is_code(place, text) and _key(place) != "env.id" and not self._is_allowed(_module(place, text)):
                self._check_not_borrowed(place, text)

    def _check_code(self, place: _Place, name: str) -> None:
        module, key = _module(place, name), _key(place)
        if self._is_allowed(module) or (key != "env.id" and LOCAL in name):
            return
        if self.trusts_nothing and module.partition(".")[0] != "rlpipe":
            raise self._refusal(place, name, "is not part of rlpipe")
        home = inspection.home_of(module)
        if home == "missing":  # the import will report that later
            if PathFinder.find_spec(module.partition(".")[0], [work_dir := str(self.config["work_dir"])]):
                raise self._refusal(place, name, f"is in {work_dir}, and not in your working directory")
        elif home == "own":
            if not self._is_own(module):
                raise self._refusal(place, name, "came with the run")
        elif key == "env.id":
            if home == "standard" or not inspection.registers_environments(module):
                raise self._refusal(place, name, f"imports a module that {_HOMES[home]}, and registers no environment")
        elif home == "standard" or not inspection.is_subclass(name, _BASES.get(key, ())):
            raise self._refusal(place, name, _HOMES[home] + _not_a_subclass(key))

    def _check_not_borrowed(self, place: _Place, name: str) -> None:
        """Refuse a name that points into a user's module, but refers to library code which that module imported."""
        if LOCAL in name or inspection.home_of(_module(place, name)) != "own":
            return
        try:
            code = import_target(_key(place), name)
        except ConfigError:  # the caller reports this error, with advice that suits its command
            return
        module = inspection.defining_module(code)
        home, bases = inspection.home_of(module), _BASES.get(_key(place), ())
        is_bound_by_user = isinstance(code, functools.partial) and home == "installed"
        if home in _HOMES and not (is_bound_by_user or inspection.is_subclass(name, bases)):
            raise self._refusal(place, name, f"comes from {module}, which {_HOMES[home]}")

    def _check_variable(self, place: _Place, text: str) -> None:
        """Refuse a reference to an environment variable, unless its value cannot leak.

        The value may be an argument of the user's own code. It may also be a number in rlpipe's own settings, since
        rlpipe never sends those anywhere.
        """
        if not (self.trusts_nothing or _is_code(place, text) or place[0] in ("logger", "transport")):
            if self._goes_to_own_code(place):
                if not isinstance(resolved(text, path=place), list | dict):  # these could name more code
                    return
            elif not set(place) & set(_ARGUMENTS) and _is_number(resolved(text, path=place)):
                return
        raise self._refusal(place, text, f"would pass your environment variable {names_in(text)[0]} on")

    def _goes_to_own_code(self, place: _Place) -> bool:
        """Whether the setting is an argument of code that the config names, and all such code is the user's."""
        if re.match(r"env\.kwargs\b", _key(place)):  # the evaluation's environment gets them too
            callees = [(*above, key) for above in (("env",), ("evaluation", "env")) for key in ("_target_", "id")]
        else:
            above = [(*place[:depth], "_target_") for depth in range(len(place), 0, -1)]
            callees = [each for each in above if _key(each) in _BASES and _key(each) != "env._target_"][:1]
        names = {at: name for at, name in _texts(self.config) if at in callees}
        return bool(names) and all(self._is_users(at, name) for at, name in names.items())

    def _is_users(self, place: _Place, name: str) -> bool:
        module = _module(place, name)
        return (
            isinstance(name, Given) or is_under(place, self.vouched) or self._is_allowed(module) or self._is_own(module)
        )

    def _check_paths(self, keys: Collection[str] | None) -> None:
        """Refuse relative paths into an untrusted `work_dir`.

        The run may not enter that directory, so such a path would name a different file, and the task would change.
        """
        work_dir = str(self.config["work_dir"])
        for place, text in _texts(self.config):
            is_argument = set(place) & {*_ARGUMENTS, "demonstrations", "data"} and not _is_code(place, text)
            is_used = (keys is None or is_under(place, keys)) and not is_under(place, self.vouched)
            if is_argument and is_used and not Path(text).is_absolute() and os.path.lexists(Path(work_dir, text)):
                raise self._refusal(place, text, f"is a path in {work_dir}, where the run may not look")

    def _check_server(self, place: _Place, address: str) -> None:
        is_used = place[0] == "cluster" or self.config["transport"].get("kind") == "redis"
        if is_used and not _THIS_MACHINE.fullmatch(address):
            raise self._refusal(place, address, "is a server that would get your credentials")

    def _is_allowed(self, module: str) -> bool:
        return "__main__" not in module and any(f"{module}.".startswith(f"{name}.") for name in self.packages)

    def _is_own(self, module: str) -> bool:
        if inspection.home_of(module) != "own":
            return False
        places, folder = [place.resolve() for place in inspection.places_of(module)], self.folder
        return not (folder and any(place.is_relative_to(folder) or folder.is_relative_to(place) for place in places))

    def _refusal(self, place: _Place, text: str, reason: str) -> ConfigError:
        if self.trusts_nothing:
            return ConfigError(
                f"the run's {_key(place)} is {text!r}, which {reason}, and only rlpipe's own classes and registered "
                "ids are trusted.\nName your own in its place. Or, if you trust the run's author, pass --trust in "
                "place of --trust-nothing, or trust=True in Python."
            )
        return ConfigError(
            f"the run's {_key(place)} is {text!r}, which {reason}.\n"
            "If you trust the run's author, pass --trust, or trust=True in Python."
        )


def _texts(value: Any, place: _Place = ()) -> Iterator[tuple[_Place, str]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(item, (*place, key))
    elif isinstance(value, str) and value and place not in (("run_dir",), ("work_dir",)):
        yield place, value
    # A set or bytes could hide a name from these checks, and still be accepted when the config is parsed.
    elif not isinstance(value, str | int | float | None):
        raise ConfigError(
            f"the run's {dotted(place)} is a {type(value).__name__}, which rlpipe never saves.\n"
            "Use only numbers, text, lists and mappings in a config."
        )


def _fact(place: _Place, text: str) -> str | None:
    """Return the "key=value" that the user must have agreed to, or None if this setting needs no trust."""
    key = _key(place)
    reaches_out = key in ("cluster.address", "transport.url") or place[:2] == ("algorithm", "options")
    return f"{key}={text}" if reaches_out or _is_code(place, text) or REFERENCE.search(text) else None


def _key(place: _Place) -> str:
    """Return the dotted key. All wrappers share one key, as do all callbacks, and `evaluation.env` counts as `env`."""
    key = dotted(place[1:] if place[:2] == ("evaluation", "env") else place)
    return re.sub(r"^(env\.wrappers|callbacks)\.\d+(\._target_)?$", r"\1", key)


def _names_code(key: str) -> bool:
    return key.endswith("_target_") or key in ("env.id", "env.wrappers", "callbacks", "evaluation.opponent")


def _is_code(place: _Place, text: str) -> bool:
    key = _key(place)
    if key in ("env.id", "evaluation.opponent"):  # a plain id or a run's folder does not name code
        return ":" in text if key == "env.id" else "/" not in text
    return _names_code(key)


def _module(place: _Place, name: str) -> str:
    return name.rpartition(":" if _key(place) == "env.id" else ".")[0]


def _not_a_subclass(key: str) -> str:
    return f", and not a subclass of {' or '.join(_BASES[key][:2])}" if key in _BASES else ""


def _is_number(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        float(value)
        return True
    return str(value).lower() in ("true", "false", "none")
