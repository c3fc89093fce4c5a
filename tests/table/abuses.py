"""Ways to copy things and to interrupt them."""

import copy
import io
import pickle
import sys
from collections import Counter
from pathlib import Path

import torch

import tokendraw

_PACKAGE = str(Path(tokendraw.__file__).parent)


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "torch.save": saved_and_loaded,
}


def interrupted(call, line):
    """Raise KeyboardInterrupt as the package is about to run its nth line. False if it has fewer.

    A line of a loop counts twice at most.
    """
    left, visits = [line], Counter()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        if event == "line":
            visits[place := (frame.f_code, frame.f_lineno)] += 1
            left[0] -= visits[place] <= 2
        if left[0] < 0:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False
