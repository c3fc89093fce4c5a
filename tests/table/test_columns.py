"""A scalar setting's storage follows from its line in `SamplingParams`."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokendraw
from tokendraw import RequestTable, SamplerConfig, SamplingParams
from tokendraw.interface.params import COLUMNS, SETTINGS
from tokendraw.requests import records

NEW_SETTINGS = """
    cap: int = _setting(7, _COUNT, "capping", extends="penalties", column="CAP")
    decay: float = _setting(0.5, _SHARE, "capping", extends="penalties", column="DECAY")
"""
LATER_RELEASE = """
import pickle, sys
from tokendraw import RequestTable, SamplerConfig, SamplingParams, list_backends, probe_backend
from tokendraw.interface.row_requests import RowRequests

def show(table, slot):
    requests = RowRequests(table.batch([slot]), table.config)
    print(*(requests.read(name).item() for name in ("cap", "decay", "presence_penalty")))

show(pickle.load(sys.stdin.buffer), 0)
config = SamplerConfig(vocab_size=9, features=["capping"])
table = RequestTable(config, "cpu", backend="portable")
show(table, table.add(SamplingParams(cap=3, decay=0.25)))
print(config.features, all(probe_backend(one, "cpu", config) for one in list_backends()))
"""


def test_one_line_gives_a_setting_its_column_and_feature_and_older_tables_its_default(tmp_path):
    package = shutil.copytree(
        Path(tokendraw.__file__).parent,
        tmp_path / "tokendraw",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    source, anchor = package / "interface" / "params.py", "    watermark: bool | None"
    source.write_text(source.read_text("utf-8").replace(anchor, NEW_SETTINGS + anchor), "utf-8")
    config = SamplerConfig(vocab_size=9, max_history=8, features=["penalties"])
    older = RequestTable(config, "cpu", backend="portable")
    older.add(SamplingParams(presence_penalty=2))
    command = [sys.executable, "-c", LATER_RELEASE]
    done = subprocess.run(command, cwd=tmp_path, input=pickle.dumps(older), capture_output=True)
    assert done.stdout.decode().splitlines() == [
        "7 0.5 2.0",
        "3 0.25 0.0",
        "('capping', 'penalties') True",  # and no backend takes it until it names the feature
    ], done.stderr.decode()


@pytest.mark.parametrize("name", sorted(SETTINGS.keys() - COLUMNS.keys()))
def test_a_setting_with_no_column_is_stored_by_hand(name):
    source = Path(records.__file__).read_text("utf-8")
    assert f"params.{name}" in source or f'values["{name}"]' in source
