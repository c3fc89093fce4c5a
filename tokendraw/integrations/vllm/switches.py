"""The environment variables that turn the plugin and its screen on."""

import os

SWITCH, SCREEN_SWITCH = "TOKENDRAW_VLLM", "TOKENDRAW_VLLM_SCREEN"


def is_on(switch: str) -> bool:
    value = os.environ.get(switch, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{switch}={value!r} must be 1 or 0")
    return value == "1"
