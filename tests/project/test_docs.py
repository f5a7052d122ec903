"""The examples in the docs run, and their links lead somewhere."""

import re
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")])


def name(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks share one namespace."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    text = page.read_text("utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert len(blocks) == text.count("```python")
    source = ""
    for block in blocks:  # each keeps the page's line numbers
        source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    script = tmp_path / f"{page.name}.py"  # torch.compile reads the file that code comes from
    script.write_text(source, "utf-8")
    exec(compile(source, script, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [name(page) for page in ROOT.glob("docs/**/*.md") if f"]({name(page)})" not in readme] == []
