"""A folder of DTensors, written by `torch.distributed.checkpoint` as safetensors files, without its pickled index."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle import files
from treadle.engine.core import Tensors
from treadle.engine.distributed import Group, TensorSpec, make_buckets
from treadle.errors import InputError


def write(folder: Path, tensors: Tensors, group: Group) -> dict[str, str]:
    """Have each process write its parts into a new folder. Return the SHA-256 of each file, by name."""
    import torch.distributed.checkpoint as dcp

    group.from_rank_zero(lambda: folder.mkdir(parents=True))
    check_shared(folder, group)
    # A file for each bucket, since the writer holds a whole file in memory.
    buckets = make_buckets({key: TensorSpec.contiguous(x.shape, x.dtype, "") for key, x in tensors.items()})
    numbers = {key: number for number, keys in enumerate(buckets, 1) for key in keys}
    writer = dcp.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
    with _own_errors():
        dcp.save(tensors, storage_writer=writer, process_group=group.handle)
    files.fsync(folder)  # The writer has flushed the files, but not their names.
    own = {path.name: digest(path) for path in folder.glob(f"shard-{group.rank + 1:05d}-*")}
    return dict(sorted(item for digests in group.all_gather(own) for item in digests.items()))


def read(folder: Path, into: Tensors, group: Group) -> None:
    """Fill whole tensors, or DTensors over `group`, however the saved ones were split."""
    import torch.distributed.checkpoint as dcp

    check_shared(folder, group)
    reader = dcp.HuggingFaceStorageReader(str(folder))
    with _own_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(into, storage_reader=reader, process_group=group.handle, no_dist=group.size == 1)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_shared(folder: Path, group: Group) -> None:
    if not all(seen := group.all_gather(folder.is_dir())):
        raise InputError(
            f"process {seen.index(False)} cannot see {folder}; a sharded run's checkpoints need a disk that all hosts "
            "share"
        )


@contextmanager
def _own_errors() -> Iterator[None]:
    """Raise the first failed process's error, such as a full disk, in place of torch's wrapper around it."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as wrapper:
        raise wrapper.failures[min(wrapper.failures)][0] from None
