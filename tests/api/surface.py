"""Every public name, with its parameters. `python -m tests.api.surface` prints them, one a line.

At each release, save that output as released.txt.
"""

import inspect
import pkgutil
import re
from importlib import import_module

import shardpool

_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def surface():
    """By dotted name: the words of its signature, such as `a`, `b=1` and `*`, or None."""
    found = {}
    for module in _public_modules():
        for name in getattr(module, "__all__", ()):
            value = found[f"{module.__name__}.{name}"] = getattr(module, name)
            for member in _own_members(value) if inspect.isclass(value) else ():
                found[f"{module.__name__}.{name}.{member}"] = getattr(value, member, None)
    return {name: _words(value) for name, value in sorted(found.items())}


def _public_modules():
    names = (module.name for module in pkgutil.walk_packages(shardpool.__path__, "shardpool."))
    return [shardpool, *(import_module(name) for name in names if "._" not in name)]


def _own_members(kind):
    """What it inherits from another library is that library's to keep."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("shardpool")]
    protocols = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__sub__")
    return {name for base in ours for name in vars(base) if name[0] != "_" or name in protocols}


def _words(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    words = []
    for parameter in parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        word = _STARS.get(parameter.kind, parameter.name)
        if parameter.default is not parameter.empty:
            word += "=" + re.sub(r" at 0x\w+|\s", "", repr(parameter.default))
        if parameter.name != "self":
            words.append(word)
    return words


def parse(text):
    rows = (line.split() for line in text.splitlines())
    return {name: words for name, *words in rows}


def breaks(released, present):
    """Say in which ways a call that worked with `released` would not with `present`."""
    for name, before in released.items():
        if name not in present:
            yield f"{name} is gone"
        elif before and present[name] is not None:
            yield from (f"{name} {change}" for change in _changes(before, present[name]))


def _changes(before, after):
    old, new = (dict(word.partition("=")[::2] for word in words) for words in (before, after))
    for position, (parameter, default) in enumerate(old.items()):
        by_position = "*" not in before[: position + 1] and parameter != "**"
        if parameter not in new:
            if parameter != "*":
                yield f"has lost {parameter}"
        elif by_position and list(new).index(parameter) != position:
            yield f"has moved {parameter}"
        elif default and new[parameter] != default:
            yield f"has another default for {parameter}"
    for parameter, default in new.items():
        if parameter not in (*old, "*", "**") and not default:
            yield f"now requires {parameter}"


if __name__ == "__main__":
    for name, words in surface().items():
        print(name, *words or ())
