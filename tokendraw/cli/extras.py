"""Checks for the optional dependencies of a command."""

from importlib.util import find_spec


def require_extra(extra: str, *modules: str) -> None:
    """Raise `ValueError`, with what to install, unless all of `modules` can be imported."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise ValueError(
            f"this command needs {', '.join(missing)}; run: pip install 'tokendraw[{extra}]'"
        )
