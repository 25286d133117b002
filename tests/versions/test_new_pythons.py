"""What only newer Pythons can show."""

import sys

import pytest

from tensorwire.dag import batched


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_batched_method_may_name_a_class_that_is_defined_later():
    class Model:
        @batched(max_size=2)
        def answer(self, requests: list[Request]):  # noqa: F821
            return requests

    class Request:
        pass

    assert Model.answer.__annotations__ == {"requests": list[Request]}
