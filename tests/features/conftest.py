import pytest
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXT = (
    "The tide came in, and the tide went out. The gulls waited on the sea wall, and the boats "
    "waited in the mud, until the tide came"
)


@pytest.fixture(autouse=True)
def _reference_backend(monkeypatch):
    """These tests are of the definitions. The conformance suite holds each backend to those."""
    monkeypatch.setenv("TOKENDRAW_BACKEND", "reference")


def _load(kind):
    transformers = pytest.importorskip("transformers")
    load = getattr(transformers, kind).from_pretrained
    try:
        return load(MODEL, local_files_only=True)
    except OSError:
        pytest.skip(f"{MODEL} is not in the cache; run: hf download {MODEL}")


@pytest.fixture(scope="session")
def tokenizer():
    return _load("AutoTokenizer")


@pytest.fixture(scope="session")
def real(tokenizer):
    """A real model's logits at the last positions of a text, and the ids before each."""
    ids = tokenizer.encode(_TEXT)
    with torch.no_grad():
        logits = _load("AutoModelForCausalLM").float()(torch.tensor([ids])).logits[0, -12:]
    return logits.clone(), [ids[:end] for end in range(len(ids) - 11, len(ids) + 1)]
