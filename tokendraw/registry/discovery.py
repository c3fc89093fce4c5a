"""Loads plugins, once, and keeps the list of their backends."""

import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from ..interface import hooks
from ..interface.backend import INTERFACE_VERSION, Backend
from ..interface.errors import BackendError, BackendWarning

# Named here and not in the package's metadata, so that a copy that is not installed has them too.
_BUILT_IN = {
    name: EntryPoint(f"tokendraw.{name}", f"tokendraw.backends.{name}", hooks.PROJECT)
    for name in ("reference", "portable", "cpu", "cuda", "gaudi", "jax")
}


@dataclass(frozen=True)
class _Plugin:
    name: str
    source: object
    backends: tuple[Backend, ...]


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())


def with_emulations(backends: tuple[Backend, ...]) -> tuple[Backend, ...]:
    return (*backends, *(backend.emulation for backend in backends if backend.emulation))


def _manager(source: object, name: str) -> pluggy.PluginManager:
    """A manager for each plugin: one whose hook fails leaves nothing behind for the others."""
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(source, name)
    manager.check_pending()
    return manager


class Registry:
    """The plugins that loaded, and why the others did not."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a plugin may call `register` as it is imported
        self._discovered = False
        self._plugins: list[_Plugin] = []
        self._listed: tuple[Backend, ...] | None = None  # until the plugins change
        self._errors: dict[str, str] = {}

    def backends(self) -> tuple[Backend, ...]:
        with self._lock:
            self._discover()
            if self._listed is None:
                found = [backend for plugin in self._plugins for backend in plugin.backends]
                self._listed = tuple(sorted(found, key=lambda one: (-one.priority, one.name)))
            return self._listed

    def module_factories(self, device_type: str) -> dict[type, Callable[[Any], Any]]:
        with self._lock:
            self._discover()
            plugins = list(self._plugins)
        factories: dict[type, Callable[[Any], Any]] = {}
        for plugin in plugins:
            hook = _manager(plugin.source, plugin.name).hook.tokendraw_modules
            for offered in hook(device_type=device_type):
                factories.update(offered)
        return factories

    def errors(self) -> dict[str, str]:
        with self._lock:
            self._discover()
            return dict(self._errors)

    def register(self, source: object, name: str) -> None:
        with self._lock:
            self._discover()
            if any(plugin.source is source for plugin in self._plugins):
                return
            try:
                plugin = _Plugin(name, source, self._collect(source, name))
                self._listed, self._plugins = None, [*self._plugins, plugin]
            except Exception as error:
                cause = error if isinstance(error, BackendError) else describe(error)
                raise BackendError(f"plugin {name!r} was refused: {cause}") from error

    def unregister(self, source: object) -> None:
        with self._lock:
            others = [plugin for plugin in self._plugins if plugin.source is not source]
            if len(others) == len(self._plugins):
                raise ValueError(f"{source!r} is not a registered plugin")
            self._listed, self._plugins = None, others

    def renew_lock(self) -> None:
        """After a fork, the lock may belong to a thread that no longer exists."""
        self._lock = threading.RLock()

    def _discover(self) -> None:
        if self._discovered:
            return
        self._discovered = True
        installed = sorted(entry_points(group=hooks.PROJECT), key=lambda point: point.name)
        try:
            for point in (*_BUILT_IN.values(), *installed):
                self._load(point)
        except BaseException:  # interrupted: the next call takes up the rest
            self._discovered = False
            raise
        for message in self._errors.values():
            warnings.warn(message, BackendWarning, stacklevel=4)

    def _load(self, point: EntryPoint) -> None:
        try:
            self.register(point.load(), point.name)
        except BackendError as error:
            self._errors[point.name] = str(error)
        except (Exception, SystemExit) as error:
            self._errors[point.name] = f"plugin {point.name!r} failed to import: {describe(error)}"

    def _collect(self, source: object, name: str) -> tuple[Backend, ...]:
        manager = _manager(source, name)
        if not manager.hook.tokendraw_backends.get_hookimpls():
            raise BackendError("it has no tokendraw_backends marked with @tokendraw.hookimpl")
        offered = next(iter(manager.hook.tokendraw_backends()), None)
        if not isinstance(offered, list | tuple) or not all(
            isinstance(backend, Backend) for backend in offered
        ):
            raise BackendError(f"tokendraw_backends returned {offered!r}, not a list of Backend")
        owners = {
            backend.name: plugin.name
            for plugin in self._plugins
            for backend in with_emulations(plugin.backends)
        }
        for backend in with_emulations(tuple(offered)):
            if backend.name in owners:
                raise BackendError(
                    f"the backend name {backend.name!r} is taken by plugin {owners[backend.name]!r}"
                )
            if not 1 <= backend.interface_version <= INTERFACE_VERSION:
                raise BackendError(
                    f"backend {backend.name!r} needs interface version "
                    f"{backend.interface_version}, and this tokendraw has version "
                    f"{INTERFACE_VERSION}; upgrade tokendraw or install a matching plugin"
                )
            owners[backend.name] = name
        return tuple(offered)


_registry = Registry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_registry.renew_lock)


def list_backends() -> tuple[Backend, ...]:
    """Every registered backend, highest priority first. Nothing is probed."""
    return _registry.backends()


def portable_backend() -> Backend:
    """The backend of plain torch ops, even if it has been unregistered."""
    return _BUILT_IN["portable"].load().tokendraw_backends()[0]


def module_factories(device_type: str) -> dict[type, Callable[[Any], Any]]:
    """What the plugins' `tokendraw_modules` offer. For one class, the latest plugin wins."""
    return _registry.module_factories(device_type)


def plugin_errors() -> dict[str, str]:
    """For each installed plugin that was left out, the reason."""
    return _registry.errors()


def register(plugin: object) -> None:
    """Add the backends of a module or object that implements `tokendraw_backends`.

    Raises `BackendError`, and adds none of them, if the hook fails, a name is taken or the
    interface version does not fit. Registering a plugin again does nothing.
    """
    _registry.register(plugin, getattr(plugin, "__name__", type(plugin).__name__))


def unregister(plugin: object) -> None:
    """Take a plugin's backends away again. Samplers that exist go on working."""
    _registry.unregister(plugin)
