"""`Reading`: what the user, or a trained model, says about how a dataset is to be read."""

from dataclasses import dataclass

from treadle.vision.data.dataset import TaskName


@dataclass(frozen=True)
class Reading:
    """Whatever is left unset is inferred from the data."""

    task: TaskName | None = None
    label_columns: tuple[str, ...] = ()
    path_column: str | None = None
