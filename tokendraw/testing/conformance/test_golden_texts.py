import pytest

from .. import golden_texts

pytestmark = pytest.mark.tokendraw_capability("golden tokens")


@pytest.mark.parametrize("name", golden_texts.CASES)
def test_a_seed_keeps_its_text_under_a_feature(subject, name):
    case = golden_texts.CASES[name]
    due = case["tokens"][: subject.size(None, emulated=1)]
    assert golden_texts.write(subject, case, len(due)) == due
