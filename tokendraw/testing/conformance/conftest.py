from collections.abc import Iterator

import pytest

from ..subject import Subject
from ..targets import Target


@pytest.fixture(scope="package")
def _subjects() -> Iterator[dict[str, Subject]]:
    subjects: dict[str, Subject] = {}
    yield subjects
    subjects.clear()  # frees the samplers' device memory for whatever tests follow


@pytest.fixture
def subject(tokendraw_backend: Target, _subjects: dict[str, Subject]) -> Subject:
    if tokendraw_backend.name not in _subjects:
        _subjects[tokendraw_backend.name] = Subject(tokendraw_backend)
    return _subjects[tokendraw_backend.name]
