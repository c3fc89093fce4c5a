"""Show each backend, whether it can run here, and which one each device gets."""

import argparse
import json
import warnings
from typing import Any

import tokendraw

from .options import choose_device
from .tabular import print_table

_TRITON_NOTE = (
    "triton is chosen only by name (TOKENDRAW_BACKEND=triton), as it has not passed the "
    "conformance suite on an AMD GPU; to test it on yours, run: tokendraw check triton"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    with warnings.catch_warnings():  # the listing gives the same reasons
        warnings.simplefilter("ignore", tokendraw.BackendWarning)
        backends = tokendraw.list_backends()
        named = [kind for backend in backends for kind in backend.device_types if kind != "*"]
        kinds = dict.fromkeys(["cpu", choose_device(None).type, *named])
        listing: dict[str, Any] = {
            "backends": [_describe(backend) for backend in backends],
            "devices": {kind: _selection(kind) for kind in kinds},
            "plugin_errors": tokendraw.plugin_errors(),
        }
    if args.json:
        print(json.dumps(listing, indent=2))
    else:
        _print(listing)
    return 0


def _describe(backend: tokendraw.Backend) -> dict[str, Any]:
    reasons = [_probe(backend, "cpu" if kind == "*" else kind) for kind in backend.device_types]
    return {
        "name": backend.name,
        "priority": backend.priority,
        "device_types": list(backend.device_types),
        "dtypes": list(backend.dtypes),
        "features": list(backend.features),
        "available": None in reasons,
        "reason": None if None in reasons else reasons[0],
        "emulation": backend.emulation.name if backend.emulation else None,
    }


def _probe(backend: tokendraw.Backend, device: str) -> str | None:
    try:
        return tokendraw.probe_backend(backend, device)
    except ValueError as error:  # a vendor's device type, unknown to torch without its runtime
        return str(error)


def _selection(device: str) -> dict[str, str | None]:
    try:
        choose_device(device)
        return {"backend": tokendraw.select_backend(device).name, "reason": None}
    except (ValueError, tokendraw.BackendError) as error:
        return {"backend": None, "reason": str(error)}


def _print(listing: dict[str, Any]) -> None:
    rows = [["backend", "priority", "devices", "available"]]
    for backend in listing["backends"]:
        devices = ", ".join(backend["device_types"]).replace("*", "any")
        state = "yes" if backend["available"] else f"no: {backend['reason']}"
        rows.append([backend["name"], backend["priority"], devices, state])
    print_table(rows)
    print()
    if any(one["name"] == "triton" and one["available"] for one in listing["backends"]):
        print(f"{_TRITON_NOTE}\n")
    rows = [["device", "gets"]]
    for device, choice in listing["devices"].items():
        rows.append([device, choice["backend"] or f"none: {choice['reason']}"])
    print_table(rows)
    for message in listing["plugin_errors"].values():
        print(f"\n{message}")
