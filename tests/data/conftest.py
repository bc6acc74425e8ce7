import pytest

from tests.data.layouts import picture, put, read


@pytest.fixture(autouse=True)
def _own_cache(own_cache):
    pass


@pytest.fixture
def read_cells(tmp_path):
    """Reads a list with these headings and cells after its paths, and a different image for each row."""

    def read_list(header, rows, separator=",", **options):
        for number in range(len(rows)):
            if not (path := tmp_path / f"{number}.png").exists():
                put(path, picture(number))
        lines = [f"path{separator}{header}", *(f"{n}.png{separator}{row}" for n, row in enumerate(rows))]
        return read(put(tmp_path / "labels.csv", "\n".join(lines)), **options)

    return read_list
