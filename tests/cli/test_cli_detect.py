import io
import json
from types import SimpleNamespace

import pytest

from tokendraw.cli.detect import _parse_ids
from tokendraw.testing.marks import VECTORS

CASE = VECTORS["detect"][0]
WORDS = [str(token) for token in CASE["tokens"]]
SECRET = "987654321987654321"


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", "42")


@pytest.fixture
def file(tmp_path):
    def write(content, name="ids.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (" ".join(WORDS), "utf-8"),
        (",".join(WORDS) + ",-1\n", "utf-8-sig"),
        ("\r\n".join(WORDS) + "\r\n", "utf-16"),
        ("\r".join(WORDS), "utf-16-be"),
        ("\t".join(WORDS), "utf-16-le"),
        (json.dumps(CASE["tokens"], indent=1), "utf-32"),
    ],
)
def test_ids_are_read_as_people_save_them(cli, file, content, encoding):
    status, out, err = cli("detect", file(content, encoding=encoding), "--ids", "--json")
    due = {name: CASE[name] for name in ("score", "p_value", "num_scored_tokens", "is_watermarked")}
    assert (status, err) == (0, "")
    assert json.loads(out) == pytest.approx(due, rel=1e-9, abs=0)


def test_a_text_scores_the_same_however_it_was_copied(cli, file, monkeypatch):
    pytest.importorskip("transformers")
    by_character = SimpleNamespace(encode=lambda text, **_: [*map(ord, text)])
    monkeypatch.setattr("tokendraw.cli.model.load_tokenizer", lambda name: by_character)
    due = cli("detect", file(str(by_character.encode(" caf\xe9 au\nlait"))), "--ids", "--json")[1]
    copied = " cafe\u0301\xa0au\r\nlait\r\n  \r\n"
    assert cli("detect", file(copied, encoding="utf-8-sig"), "--json")[1] == due
    legacy = file(" caf\xe9 au\nlait", encoding="cp1252")
    assert cli("detect", legacy, "--json", "--encoding", "cp1252")[1] == due


def test_stdin_is_read_and_the_verdict_is_one_line(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(" ".join(WORDS).encode())))
    verdict = "watermarked: p_value 1.65e-19, score 89.5, scored tokens 20\n"
    assert cli("detect", "-", "--ids") == (0, verdict, "")


def test_a_key_file_outranks_the_variable_and_the_options_count(cli, file):
    case = VECTORS["detect"][9]
    key = file(case["key"].upper() + "\r\n", "key", "utf-16")
    options = ["--key-file", key, "--alpha", 0.3, "--context-width", 5, "--threshold", 0.3]
    found = json.loads(cli("detect", file(str(case["tokens"])), "--ids", "--json", *options)[1])
    assert (found["p_value"], found["is_watermarked"]) == (pytest.approx(case["p_value"]), True)


def test_too_short_a_text_gets_a_message(cli, refusal, file):
    assert "too short" in refusal("detect", file(" \n"), "--ids")
    assert "too short" in refusal("detect", file("\n"))
    status, out, err = cli("detect", file("5 " * 100), "--ids")
    assert (status, out.partition(":")[0]) == (0, "too short to tell")
    assert "too short" in err
    assert cli("detect", file(str(list(range(40)))), "--ids")[1].startswith("no watermark found")


def test_a_file_that_cannot_be_read_is_refused_with_the_cause(refusal, file, tmp_path):
    assert "line 2: '3.5' is not a token id" in refusal("detect", file("1 2\r\n3.5"), "--ids")
    assert "No such file" in refusal("detect", tmp_path / "missing", "--ids")
    assert "not utf-8 text" in refusal("detect", file("caf\xe9", encoding="cp1252"))
    assert "NUL" in refusal("detect", file("PK\3\4\0 and more"))
    assert "no text encoding" in refusal("detect", file("1"), "--encoding", "braille")


def test_a_missing_or_bad_key_is_refused_and_never_shown(refusal, file, monkeypatch):
    command = ["detect", file("1 2 3"), "--ids"]
    errors = [refusal(*command, "--key", SECRET)]
    for bad in (f"-{SECRET}", f"{SECRET}000", f"key={SECRET}"):
        monkeypatch.setenv("TOKENDRAW_WATERMARK_KEY", bad)
        errors += [refusal(*command), refusal(*command, "--key-file", file(bad, "key"))]
    assert SECRET not in "".join(errors)
    monkeypatch.delenv("TOKENDRAW_WATERMARK_KEY")
    assert "set TOKENDRAW_WATERMARK_KEY" in refusal(*command)


@pytest.mark.parametrize(
    "written", ["5;17;3", '"5","17","3"', "['5', '17', '3']", "5.0\n17.0\n3.0"]
)
def test_ids_from_a_spreadsheet_are_the_same_ids(written):
    assert _parse_ids(written, "the file") == [5, 17, 3]
    with pytest.raises(ValueError, match="not a token id"):
        _parse_ids(f"{written} 1.000", "the file")
