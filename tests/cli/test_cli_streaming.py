import io

from tokendraw.cli.streaming import TextStream, Transcript


def decode_bytes(ids):
    return bytes(ids).decode(errors="replace")


def test_a_character_is_held_back_until_its_last_byte():
    stream = TextStream(decode_bytes, "é".encode())
    assert [stream.push(byte) for byte in "a🙂é".encode()] == ["a", "", "", "", "🙂", "", "é"]
    assert stream.finish() == ""


def test_a_character_that_the_token_limit_cuts_short_is_dropped():
    stream = TextStream(lambda ids: b"".join(ids).decode(errors="replace"), [b"x"])
    assert stream.push(b"ok\xf0\x9f") == ""
    assert stream.finish() == "ok"


def test_a_stray_byte_does_not_swallow_what_follows():
    stream = TextStream(decode_bytes, b"x")
    assert [stream.push(byte) for byte in b"\xffab"] == ["", "\ufffda", "b"]


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    words = ["", " one", " two"]  # id 0 is a special token
    stream = TextStream(lambda ids: "".join(words[i] for i in ids).lstrip(), [1])
    assert [stream.push(token) for token in (2, 0, 1)] == [" two", "", " one"]


def test_a_later_answer_waits_for_the_one_before_it():
    out = io.StringIO()
    transcript = Transcript(["p", "q"], out)
    transcript.write(1, "late", last=True)
    transcript.write(0, "live")
    assert out.getvalue() == "==> p <==\nlive"
    transcript.write(0, "", last=True)
    assert out.getvalue() == "==> p <==\nlive\n\n==> q <==\nlate\n"
