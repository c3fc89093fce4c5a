"""The suite catches each faulty sampler, by the test that names the rule it breaks."""

import pkgutil
from importlib import import_module
from inspect import signature

import pytest
from mutants import MUTANTS, Sound, TopKKeepsOneMore

import tokendraw
from tokendraw.testing import conformance
from tokendraw.testing.recipes import SMALL
from tokendraw.testing.subject import Subject
from tokendraw.testing.targets import named_target

SUITE = {
    name.removeprefix("test_"): function
    for module in pkgutil.iter_modules(conformance.__path__)
    for name, function in vars(import_module(f"{conformance.__name__}.{module.name}")).items()
    if name.startswith("test_")
}


def run(rule, sampler, **arguments):
    class Plugin:
        @tokendraw.hookimpl
        def tokendraw_backends(self):
            record = {"device_types": ("cpu",), "priority": 0, "probe": lambda device: None}
            return [tokendraw.Backend(name="mutant", create=sampler, **record)]

    tokendraw.register(plugin := Plugin())
    try:
        subject = Subject(named_target("mutant"))
        if "table" in signature(SUITE[rule]).parameters:
            arguments["table"] = tokendraw.RequestTable(subject.sampler(SMALL).config, "cpu")
        SUITE[rule](subject, **arguments)
    finally:
        tokendraw.unregister(plugin)


@pytest.mark.parametrize(
    ("mutant", "rule", "arguments"), MUTANTS, ids=[mutant.__name__ for mutant, *_ in MUTANTS]
)
def test_a_fault_is_caught_by_the_test_of_its_rule(mutant, rule, arguments):
    run(rule, Sound, **arguments)
    with pytest.raises(AssertionError):
        run(rule, mutant, **arguments)


def test_a_generated_failure_is_shrunk_to_one_plain_row():
    with pytest.raises(AssertionError) as failure:
        run("tokens_equal_the_references_on_generated_cases", TopKKeepsOneMore)
    message = str(failure.value)
    assert message.startswith("row 0: got token")
    assert "top_p=1.0, min_p=0.0" in message
    assert "logits: torch.float32, 63 columns" in message
