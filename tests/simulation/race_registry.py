"""Associates scripted races with the rules that they require."""

from functools import partial
from itertools import product

import pytest

from .mutations import remove_rule


class RaceRegistry:
    def __init__(self):
        self.cases = []  # The parameters of `check_race`.

    def requires_rules(self, *rules, **parameters):
        """Register the race for each of `rules`, and for each combination of the values of `parameters`."""

        def register_race(race):
            for rule, *values in product(rules, *parameters.values()):
                variant = partial(race, **dict(zip(parameters, values, strict=True)))
                names = (getattr(part, "__name__", part) for part in (race, *values, rule))
                self.cases.append(pytest.param(variant, rule, id="-".join(names)))
            return race

        return register_race

    def list_rules(self):
        return {case.values[1] for case in self.cases}


def check_race(race, rule):
    race()
    with remove_rule(rule), pytest.raises(AssertionError):
        race()
