import pytest

from .. import golden

pytestmark = pytest.mark.tokendraw_capability("golden tokens")


@pytest.mark.parametrize("vocab_size", sorted({case["logits"][1] for case in golden.CASES}))
def test_a_seed_keeps_its_tokens(subject, vocab_size):
    for case in golden.CASES:
        if case["logits"][1] == vocab_size:
            logits = golden.logits_of(case)
            logits = logits if logits.dtype in subject.dtypes else logits.float()
            counter = {"seed": case["seed"], "step": case["step"]}
            subject.expect(logits, case["token"], **counter, **case["settings"])
