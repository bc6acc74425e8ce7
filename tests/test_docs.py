import re

import pytest

from tests.doc_tables import PAGES, refreshed
from treadle.ipu import config

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "<!-- table" in text])
def test_generated_tables_are_current(name):
    assert TEXTS[name] == refreshed(TEXTS[name]), "run `python -m tests.doc_tables`"


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "```python" in text])
def test_examples_run_and_their_assertions_hold(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config, "_system", config.System())
    for example in re.findall(r"```python\n(.*?)```", TEXTS[name], re.S):
        exec(example, {})
