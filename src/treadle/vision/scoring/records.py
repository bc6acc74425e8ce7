"""Scores as they are logged: a flat dict whose keys start with the name of the set."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Record = dict[str, Any]
"""A line of metrics.jsonl."""


def scores_in(record: Record, name: str = "validation") -> Record:
    """Return the scores of one set, with the `name_` prefix removed from their keys."""
    return {key.removeprefix(f"{name}_"): value for key, value in record.items() if key.startswith(f"{name}_")}
