"""The checker that the engines' plugins share."""

import pytest

from tokendraw.integrations.seams import AnyOf, Seam, check_seams

CODE = '''
class Sampler(Base):
    def add(self, slot: int, params) -> None:
        """Note a request."""
        needs: bool = self.states.add(slot, params, strict=True)
        if needs:
            self.needs[slot] = 1
        else:
            log(f"slot {slot:d} is plain")
'''
DIGEST = "2dc4335b"  # the same in every version of Python


@pytest.fixture
def faults(tmp_path):
    def faults(*seams, code=CODE):
        (tmp_path / "sampler.py").write_text(code)
        return check_seams(seams, {"engine": tmp_path})

    return faults


def seam(cause="cause", **facts):
    return Seam("engine/sampler.py:Sampler.add", cause, **facts)


@pytest.mark.parametrize(
    "statement",
    [
        "needs = self.states.add(slot, params, strict=True)",
        "needs = self.states.add(slot, ...)",
        "needs = self.states.add(..., strict=True)",
        "needs = ...",
        "self.needs[slot] = 1",
        "if needs: ...",
        ("gone = 1", "self.needs[slot] = 1"),
    ],
)
def test_a_whole_statement_is_found_at_any_depth(faults, statement):
    assert faults(seam(has=(statement,))) == []


@pytest.mark.parametrize(
    "statement",
    [
        "self.states.add(...)",
        "needs = self.states.add(slot, params)",
        "needs = self.states.add(params, ...)",
        "needs = self.states.add(..., strict=False)",
        "needs = self.states.add(..., lax=...)",
        "needs[slot] = 1",
        "self.needs[slot] = True",
        "if not needs: ...",
    ],
)
def test_a_part_of_a_statement_is_no_match(faults, statement):
    due = f"cause (engine/sampler.py:Sampler.add no longer has `{statement}`)"
    assert faults(seam(has=(statement,))) == [due]


def test_a_statement_that_has_grown_is_drift(faults):
    grown = CODE.replace("[slot] = 1", "[slot] = 1 or self.states.masks(slot)")
    assert faults(seam(has=("self.needs[slot] = 1",)), code=grown)


@pytest.mark.parametrize(
    ("old", "new", "drifts"),
    [
        ("Note a request.", "Other words.", False),
        ("needs: bool = self.states.add(", "needs = self.states.add(  # why\n", False),
        ("slot: int", "slot", False),
        ("        if needs:", "        self.states.masks(slot)\n        if needs:", True),
        ("slot, params, strict", "params, slot, strict", True),
        ("params) ->", "params=None) ->", True),
    ],
)
def test_a_digest_follows_the_code_and_not_its_layout(faults, old, new, drifts):
    assert old in CODE
    found = faults(seam(digests=f"ffffffff {DIGEST}"), code=CODE.replace(old, new))
    assert ["has changed, to digest" in fault for fault in found] == [True] * drifts


def test_one_group_must_hold_and_the_nearest_gives_the_faults(faults):
    holds, old, new = seam(), seam("old", parameters="self x"), seam("new", has=("x = 1",))
    assert faults(AnyOf([old], [holds])) == []
    (fault,) = faults(AnyOf([old, holds], [holds, new]))
    assert fault.startswith("new")


@pytest.mark.parametrize("code", ["", "def (", "\0"])
def test_a_place_that_cannot_be_read_is_gone(faults, code):
    assert faults(seam(), code=code) == ["cause (engine/sampler.py:Sampler.add is gone)"]
