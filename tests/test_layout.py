"""The engine and the image trainer stay in small subpackages, each used only through what its `__init__` lists."""

import ast
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
PACKAGES = [path.parent for top in ("engine", "vision") for path in (SOURCE / "treadle" / top).rglob("__init__.py")]
# `vision.models` is a public package, whose `__all__` is for users.
SUBPACKAGES = [path for path in PACKAGES if path.parent.name != "treadle" and path.name != "models"]


def dotted(folder):
    return ".".join(folder.relative_to(SOURCE).parts)


@pytest.fixture(scope="module")
def imports():
    """Each (file, imported name in full)."""
    return [
        (path, f"{node.module}.{alias.name}")
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]


@pytest.mark.parametrize("folder", PACKAGES, ids=dotted)
def test_a_folder_has_at_most_14_modules(folder):
    assert len(list(folder.glob("*.py"))) <= 14


@pytest.mark.parametrize("folder", SUBPACKAGES, ids=dotted)
def test_an_init_states_the_job_and_lists_exactly_what_others_import(folder, imports):
    init, prefix = ast.parse((folder / "__init__.py").read_text()), f"{dotted(folder)}."
    assignments = (node for node in init.body if isinstance(node, ast.Assign))
    declared = (ast.literal_eval(node.value) for node in assignments if node.targets[0].id == "__all__")
    imported = [alias.name for node in init.body if isinstance(node, ast.ImportFrom) for alias in node.names]
    listed = next(declared, imported)
    outside = (name for path, name in imports if name.startswith(prefix) and folder not in path.parents)
    assert ast.get_docstring(init)
    assert set(listed) == {name.removeprefix(prefix).split(".")[0] for name in outside}


def test_the_paths_in_the_architecture_page_exist():
    root = SOURCE.parent
    paths = re.findall(r"`([\w/*]+/[\w*]*(?:\.py)?)`", (root / "docs" / "architecture.md").read_text())
    assert len(paths) > 50
    assert [path for path in paths if not any(any(top.glob(path)) for top in (root, SOURCE, SOURCE / "treadle"))] == []
