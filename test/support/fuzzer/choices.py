"""Every random decision has a name, so that a case can be replayed and simplified."""

import random


class Choices:
    """Draws from a seed. Without one, every choice that is not `fixed` takes its first option."""

    def __init__(self, seed=None, fixed=None):
        self._random = None if seed is None else random.Random(seed)
        self._fixed = fixed or {}
        self.scope = ""
        self.made = {}
        """The value and the options of each choice, by name."""

    def pick(self, name, *options):
        """One of the options, which go from simple to complex. Repeat one to favour it."""
        name = self.scope + name
        while name in self.made:
            if self.made[name][0] in options:
                return self.made[name][0]
            name += "+"
        if self._fixed.get(name, self) in options:
            value = self._fixed[name]
        else:
            value = self._random.choice(options) if self._random else options[0]
        self.made[name] = value, list(dict.fromkeys(options))
        return value

    def pick_or_omit(self, name, *options):
        """Like `pick`, but simplest of all is None, which no seed draws."""
        drawn = self._random is not None or self._fixed.get(self.scope + name) in options
        value = self.pick(name, *options) if drawn else None
        self.made[self.scope + name] = value, [None, *dict.fromkeys(options)]
        return value

    def given(self, name, *options):
        """Like `pick`, but no seed draws it: it is fixed, or else the first option."""
        value = self._fixed.get(name, options[0])
        self.made[name] = value, list(options)
        return value

    def pick_from(self, name, items):
        return items[self.pick(name, *range(len(items)))]

    def chance(self, name, one_in):
        return self.pick(name, *[False] * (one_in - 1), True)

    @property
    def case(self):
        """The choices that replay this program without a seed."""
        return {name: value for name, (value, options) in self.made.items() if value != options[0]}
