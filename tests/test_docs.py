import re

import pytest

from tests.doc_tables import PAGES, ROOT, with_current_tables
from treadle.ipu import config

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "<!-- table" in text])
def test_generated_tables_are_current(name):
    assert TEXTS[name] == with_current_tables(TEXTS[name]), "run `python -m tests.doc_tables`"


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "```python" in text])
def test_examples_run_and_their_assertions_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config, "_system", config.System())
    for example in re.findall(r"```python\n(.*?)```", TEXTS[name], re.S):
        exec(example, {})


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def resolves(folder, link, page=None):
    """Whether `FILE#ANCHOR` exists, with GitHub's anchors for headings. A link without FILE is to `page`."""
    file, _, anchor = link.partition("#")
    target = folder / file if file else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.M)
    return anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_their_anchors_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page.parent, link, page)] == []


def test_pages_that_the_source_mentions_exist():
    sources = [*(ROOT / "src").rglob("*.py"), *(ROOT / "benchmarks").glob("*.py")]
    links = re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", "".join(path.read_text(encoding="utf-8") for path in sources))
    assert [link for link in links if not resolves(ROOT, link)] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in TEXTS["README.md"]] == []
