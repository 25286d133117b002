"""The programs in the docs run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support import scripts

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    ["README.md"]
    + [
        f"docs/{name}.md"
        for name in (
            "graphs",
            "channels",
            "accelerators",
            "collectives",
            "groups",
            "testing",
            "arrays",
        )
    ],
)
def test_the_pages_program_runs(page, tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert scripts.run(scripts.write(tmp_path, program))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
