"""`Reading`: what the user, or a trained model, says about how a dataset is to be read."""

from dataclasses import dataclass, replace
from pathlib import Path

from treadle.vision.data.dataset import TaskName

NO_COLUMN = "none"
"""As `group_column`, this turns off the columns that give groups by default."""


@dataclass(frozen=True)
class Reading:
    """Whatever is left unset is inferred from the data."""

    task: TaskName | None = None
    label_columns: tuple[str, ...] = ()
    path_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None
    image_dir: Path | None = None
    outputs: tuple[str, ...] = ()
    """The outputs of the model that is to be scored, which help to tell names from separators and classes from sets."""
    optional: frozenset[str] = frozenset()
    """The flags among those above, such as `path-column`, that apply only if the data has what they name."""
    lenient: bool = False
    """Accept data that can be audited but not trained on: no labels, or a class or set without a readable image."""
    legacy: bool = False
    """Read as treadle did for run format 1, so that an old run gets the same images.

    Class folders keep their masks, lose their HEIC files, and are not checked for links, copies, similar names or
    conflicting lists. Lists accept labels like `NA`, and only columns like `split` assign their rows to sets.
    """

    def for_model(self, trained: "Reading", outputs: tuple[str, ...]) -> "Reading":
        """Return the reading for scoring a model whose data was read as `trained`. The user's options come first."""
        unset = {
            "label-column": not self.label_columns,
            "path-column": not self.path_column,
            **dict.fromkeys(("group-column", "group-pattern"), not (self.group_column or self.group_pattern)),
        }
        grouping = trained if unset["group-column"] else self
        return replace(
            self,
            task=trained.task,
            label_columns=self.label_columns or trained.label_columns,
            path_column=self.path_column or trained.path_column,
            group_column=grouping.group_column,
            group_pattern=grouping.group_pattern,
            outputs=outputs,
            optional=frozenset(filter(unset.get, unset)),
        )
