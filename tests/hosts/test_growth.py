"""The counts in docs/clusters.md are those of real plans, and grow in proportion."""

import re
from pathlib import Path

import pytest

from benchmarks import growth

PAGE = Path(__file__).parents[2] / "docs" / "clusters.md"


@pytest.mark.parametrize("shape", growth.SHAPES)
def test_the_documented_counts(shape):
    rows = re.findall(rf"^\| {shape} \|(.*)\|.* ms \|$", PAGE.read_text(), re.M)
    table = [[int(cell.replace(",", "")) for cell in row.split("|")] for row in rows]
    assert table == [[n, *growth.count(growth.plan_for(shape, n))] for n in (10, 100, 1000)]
    assert all(large <= 11 * small for small, large in zip(table[1], table[2], strict=True))
