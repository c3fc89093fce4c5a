"""Openings for a base model to continue."""

from itertools import product

_PLACES = [
    "In Lisbon",
    "At the lab",
    "After the storm",
    "Last week",
    "In 1850",
    "On the farm",
    "At sea",
    "In court",
]
_PEOPLE = [
    "a doctor",
    "the mayor",
    "two students",
    "an engineer",
    "my sister",
    "the team",
    "a cook",
    "a reporter",
]

PROMPTS = [f"{place}, {person}" for place, person in product(_PLACES, _PEOPLE)]
