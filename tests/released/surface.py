"""Describes what a release offers, and finds what a later tree no longer does.

To record a release, run `PYTHONPATH=CHECKOUT python tests/released/surface.py`. It writes
`VERSION.json` beside this file. A recorded file is never edited.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import json
import pkgutil
import re
from importlib import import_module
from pathlib import Path
from unittest import mock

import pluggy

import tokendraw
from tokendraw.cli import main

_PAGE = Path(__file__).parents[2] / "docs" / "public.md"
_DUNDERS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def _is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("tokendraw")


def _text(value):
    """A default or a constant, with no address in it."""
    return getattr(value, "__qualname__", None) or repr(value)


def _parameters(function):
    """Each as "KIND name" or "KIND name=default"."""
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={_text(p.default)}")
        for p in inspect.signature(function).parameters.values()
    ]


def _members(cls):
    names = set()
    for base in filter(_is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
    return sorted(name for name in names if not name.startswith("_") or name in _DUNDERS)


def describe(value):
    if isinstance(value, enum.EnumMeta):
        return {"values": {name: repr(item.value) for name, item in value.__members__.items()}}
    if inspect.isclass(value):
        facts = {"bases": [base.__name__ for base in value.__mro__[1:-1]], "members": {}}
        if _is_ours(value.__init__) or dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            facts["parameters"] = _parameters(value)
        if getattr(value, "_is_protocol", False):
            facts.pop("parameters", None)
        if dataclasses.is_dataclass(value):
            facts["fields"] = [field.name for field in dataclasses.fields(value)]
        for name in _members(value):
            member = getattr(value, name, None)
            is_method = inspect.isroutine(member) and name not in facts.get("fields", ())
            facts["members"][name] = describe(member) if is_method else {}
        return facts
    if isinstance(value, pluggy.HookimplMarker):  # its arguments are pluggy's to keep
        return {"value": value.project_name}
    if callable(value):
        return {"parameters": _parameters(value)}
    if isinstance(value, tuple | list | dict | set | frozenset):
        return {"holds": sorted(map(_text, value))}
    return {"value": value if isinstance(value, int | float | str) else _text(value)}


def offered(module):
    if hasattr(module, "__all__"):
        return list(module.__all__)
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (name.isupper() or getattr(value, "__module__", None) == module.__name__)
    ]


def _flags(parser):
    facts = {"members": {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            facts["members"] |= {name: _flags(sub) for name, sub in action.choices.items()}
            continue
        for flag in action.option_strings or [action.dest]:
            facts["members"][flag] = {
                "takes": f"{type(action).__name__} nargs={action.nargs} default={action.default}",
                "holds": sorted(map(str, action.choices or ())),
            }
    facts["required"] = [action.dest for action in parser._actions if action.required]
    return facts


def command_line():
    """The flags of the parser that `main` builds."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, contextlib.suppress(SystemExit):
        main([])
    return _flags(parse_args.call_args.args[0])


def current(path):
    return command_line() if path == "command line" else describe(pkgutil.resolve_name(path))


def _broken_parameters(old, new):
    """A new parameter needs a default, and may not move a positional one."""
    for place, parameter in enumerate(old):
        kind, _, rest = parameter.partition(" ")
        # A parameter may gain a default.
        same = [i for i, other in enumerate(new) if parameter in (other, other.partition("=")[0])]
        if not same or (kind in _POSITIONAL and same != [place]):
            yield f"the parameter {rest} ({kind}) is gone, has moved or has another default"
    for parameter in new:
        if parameter not in old and "=" not in parameter and not parameter.startswith("VAR_"):
            yield f"the parameter {parameter} is newly required"


def breaks(path, old, new):
    """Each way in which `new` fails a program that was written for `old`."""
    for fact, was in old.items():
        now = new.get(fact)
        if now is None:
            yield f"{path} is another kind of thing: it has no {fact}"
        elif fact == "parameters":
            yield from (f"{path}: {cause}" for cause in _broken_parameters(was, now))
        elif fact == "members":
            for name in was:
                if name in now:
                    yield from breaks(f"{path} {name}", was[name], now[name])
                else:
                    yield f"{path} {name} is gone"
        elif not _still_holds(path, fact, was, now):
            yield f"{path}: {fact} was {was}, and is {now}"


def _still_holds(path, fact, was, now):
    if fact == "values":
        return was.items() <= now.items()
    if fact == "required":
        return set(now) <= set(was)
    if isinstance(was, list):
        return set(was) <= set(now)
    return now >= was if ":MAX_" in path else now == was  # a limit may rise


def public_names():
    """Each "module:name" in the tables of docs/public.md."""
    for short, names in re.findall(r"^\| `([\w.]+)` \| (.*?) \|", _PAGE.read_text("utf-8"), re.M):
        module = short if short == "tokendraw" else f"tokendraw.{short}"
        listed = offered(import_module(module)) if names == "All" else re.findall(r"\w+", names)
        yield from (f"{module}:{name}" for name in listed)


def record():
    paths = list(public_names())
    lines = [
        f"{json.dumps(path)}: {json.dumps(current(path))}" for path in [*paths, "command line"]
    ]
    file = Path(__file__).with_name(f"{tokendraw.__version__}.json")
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    record()
