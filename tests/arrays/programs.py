"""Random short programs that index, alias and assign. They are source text, so that Python's own
rules for `+=` and swaps apply, and so that a failure prints something that can be run."""

import contextlib
import operator

import numpy as np

from .random_arrays import key_giving, random_slice

#: Each is a view, a copy, a scalar or the array itself, as NumPy decides.
DERIVED = [
    *["{}", "{}.T", "{}.real", "{}.imag", "np.real({})", "np.imag({})", "{}.conj()", "{}[()]"],
    *["np.flip({})", "np.squeeze({})", "np.expand_dims({}, 0)", "np.expand_dims({}, ())"],
    *["{}.copy()", "np.copy({})", "{0}.astype({0}.dtype, copy=False)", "{}.astype(complex)"],
    *["+{}", "np.round({})", "np.where(True, {}, 0)", "np.zeros_like({})", "next(iter({}))"],
    *[
        "{}.sum()",
        "{}[..., None].sum(0)",
        "{}.sum(keepdims=True)",
        "{}.real.max()",
        "{0}.real @ {0}.real.T",
    ],
]
ERRORS = (TypeError, ValueError, IndexError)


def _text(key):
    def item(one):
        if isinstance(one, slice):
            return ":".join("" if n is None else str(n) for n in (one.start, one.stop, one.step))
        return "..." if one is ... else str(one)

    return ", ".join(map(item, key)) or "()"


class Statements:
    """Draws statements about `names`, whose values are NumPy's."""

    def __init__(self, rng, names):
        self.rng, self.names = rng, names

    def name(self):
        return self.rng.choice(list(self.names))

    def value(self, text):
        return eval(text, {"np": np}, self.names)

    def is_assigned_safely(self, *texts):
        """NumPy misses the overlap of two vectors with different strides, and skips its check of
        a read-only array that is copied to itself."""
        target, source = map(self.value, texts)
        if not np.shares_memory(target, source):
            return True
        return target.flags.writeable and (target.ndim != 1 or target.strides == source.strides)

    def indexed(self):
        rng, name = self.rng, self.name()
        share, key = rng.choice([0.3, 1]), []
        for length in self.names[name].shape:
            if length and rng.random() < share:
                number = rng.randrange(-length, length)
                key.append(rng.choice([number] * 7 + [f"np.array({number})"]))
            else:
                key.append(random_slice(rng, length))
        return f"{name}[{_text(key + rng.choice([[], [], [], [], [...], [None]]))}]"

    def like(self, text):
        """A part of any array, often the same one, that has the shape of this expression."""
        rng, shape = self.rng, self.value(text).shape
        fitting = [
            (name + turn, seen)
            for name, value in self.names.items()
            for turn, seen in (("", value.shape), (".T", value.shape[::-1]))
            if len(seen) >= len(shape) and all(seen) and all(map(operator.ge, seen, shape))
        ]
        base, seen = rng.choice(fitting or [(text, shape)])
        key = [*key_giving(rng, seen[: len(shape)], shape)[:-1]]
        key += [rng.randrange(length) for length in seen[len(shape) :]]
        return f"{base}[{_text(key)}]" + ("[::-1]" if shape and rng.random() < 0.3 else "")

    def draw(self):
        rng, new = self.rng, f"v{len(self.names)}"
        name, place = self.name(), self.indexed()
        other = self.like(place)
        if not self.is_assigned_safely(place, other):
            return self.draw()
        return rng.choice(
            [
                f"{new} = {place}",
                f"{new} = {place}",
                *(f"{new} = {form.format(name)}" for form in rng.sample(DERIVED, 3)),
                f"{place}, {other} = {other}, {place}",
                f"{place} = {other}",
                f"{place} = {rng.randint(10, 99)}",
                f"{place} -= {other}",
                f"{name} += {self.like(name)}",
                f"{name} += {rng.choice([1, 1, 0.5])}",
                f"{name}.real += 1",
                f"np.subtract({other}, {self.like(place)}, out={place})",
                f"np.add({place}, 7, out={other}, where={self.like(place)}.real > 0)",
                f"np.copyto({place}, {other})",
                f"np.sum({other}[None], 0, out={place})",
            ]
        )


def run(program, names):
    """Also returns which statements raised."""
    names, raised = dict(names), []
    for statement in program:
        try:
            exec(statement, {"np": np}, names)
        except ERRORS:
            raised.append(statement)
    return names, raised


def _copies(first):
    return {name: values.copy() for name, values in first.items()}


def random_program(rng, first, length, may_raise):
    program = []
    while len(program) < length:
        names, raised = run(program, _copies(first))
        with contextlib.suppress(AttributeError):  # a scalar's parts cannot be set
            statement = Statements(rng, names).draw()
            after, now_raised = run([*program, statement], _copies(first))
            is_exact = all(np.all(abs(value) < 2**40) for value in after.values())
            if is_exact and (now_raised == raised or (may_raise and rng.random() < 0.3)):
                program.append(statement)
    return program
