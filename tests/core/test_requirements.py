"""What pip would make of the project's requirements, beside what a user already has."""

import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def keeps(name, version, lines):
    requirements = [r for r in map(Requirement, lines) if r.name == name]
    assert requirements
    return all(r.specifier.contains(version, prereleases=True) for r in requirements)


# Intel's builds are pre-releases, which sort below the release of the same number.
@pytest.mark.parametrize("version", ["2.11.0a0+git009b5f6", "2.10.0a0+git0", "2.7.1+hpu.1.22.0"])
def test_neither_the_package_nor_an_extra_replaces_the_torch_that_came_with_a_gaudi(version):
    extras = [line for extra in EXTRAS.values() for line in extra]
    assert keeps("torch", version, PROJECT["dependencies"] + extras)


@pytest.mark.parametrize("minor", range(25, 37))
@pytest.mark.parametrize("build", ["0", "0+empty", "1.dev3+g1234567"])
def test_the_vllm_extra_admits_the_releases_that_are_covered(minor, build):
    covered = minor in (26, 30, 32, 33, 34, 35)
    assert keeps("vllm", f"0.{minor}.{build}", EXTRAS["vllm"]) == covered
