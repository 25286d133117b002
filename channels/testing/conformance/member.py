"""One member of the group under test, as a check sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from ...accelerator.context import device_module
from ...communicators.base import method_of

_TOLERANCES = {"float8": 0.13, "bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-6}


@dataclass
class Member:
    """What a check is given. Values are made and read without the code under test."""

    communicator: Any
    handles: list[Any]
    #: This process's place among `handles`. The communicator may give it another rank.
    index: int
    device: Any
    library: str

    @property
    def rank(self) -> int:
        return self.communicator.get_self_rank()  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return len(self.handles)

    @property
    def streams(self) -> Any:
        """The torch device module, or None where these arrays have no streams."""
        if self.library != "torch" or self.device.type == "cpu":
            return None
        module = device_module(self.device.type)
        return module if hasattr(module, "Stream") else None

    def call(self, name: str, *arguments: Any) -> Any:
        return method_of(self.communicator, name)(*arguments)

    def has_dtype(self, name: str) -> bool:
        return name == "bool" or hasattr(import_module(self.library), name)

    def dtype(self, name: str) -> Any:
        module = import_module(self.library)
        return getattr(module, name) if self.library == "torch" else module.dtype(name)

    def array(self, values: Any, dtype: str = "float32") -> Any:
        host = import_module("numpy").array(values, order="C")
        if self.library == "torch":
            return import_module("torch").from_numpy(host).to(self.dtype(dtype)).to(self.device)
        return import_module(self.library).asarray(host.astype(dtype))

    def blank(self, shape: Sequence[int], dtype: str = "float32") -> Any:
        """Of a value that no check expects, so that memory left unwritten shows."""
        return self.array(import_module("numpy").full(tuple(shape), 96), dtype)

    def recv(self, shape: Sequence[int], dtype: str, peer: int, method: str = "recv") -> Any:
        """With an allocator, as in a graph."""
        return self.call(method, tuple(shape), self.dtype(dtype), peer, self.allocate)

    def allocate(self, shape: Sequence[int], dtype: Any) -> Any:
        if self.library == "torch":
            return import_module("torch").empty(shape, dtype=dtype, device=self.device)
        return import_module(self.library).empty(shape, dtype)

    def expect(self, array: Any, expected: Any, what: str, dtype: str = "float32") -> None:
        numpy = import_module("numpy")
        expected = numpy.asarray(expected)
        kind = type(self.array(0, dtype))
        require(isinstance(array, kind), f"{what} is of {type(array)}, not {kind}")
        found, wanted = (tuple(array.shape), array.dtype), (expected.shape, self.dtype(dtype))
        require(found == wanted, f"{what} has shape and dtype {found}, not {wanted}")
        if self.library == "torch":
            require(array.device == self.device, f"{what} is on {array.device}, not {self.device}")
        values = self._read(array, dtype)
        if numpy.array_equal(values, expected):
            return
        name = {"complex64": "float32"}.get(dtype, dtype.partition("_")[0])
        tolerance = _TOLERANCES.get(name, 1e-14)
        wrong = numpy.flatnonzero(~numpy.isclose(values, expected, tolerance, tolerance))
        if wrong.size:
            raise AssertionError(
                f"{what} is wrong in {wrong.size} of {expected.size} elements: element {wrong[0]} "
                f"is {values.flat[wrong[0]]}, not {expected.flat[wrong[0]]}"
            )

    def _read(self, array: Any, dtype: str) -> Any:
        if self.library == "torch":
            host = array.detach().cpu()
            is_foreign = dtype.startswith(("bfloat", "float8"))
            array = (host.float() if is_foreign else host).numpy()
        elif self.library == "cupy":
            array = array.get()
        return array.view("uint8") if dtype == "bool" else array  # a true must be exactly 1


def require(condition: object, complaint: str) -> None:
    """`assert`, which `python -O` cannot remove."""
    if not condition:
        raise AssertionError(complaint)
