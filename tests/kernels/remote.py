"""Stands in for `native.call`, and runs each kernel in another process, on copies of exactly its tensors' memory."""

import ctypes
import struct
import subprocess
from pathlib import Path

import torch

from treadle.engine.compile.kernels import build


class Remote:
    def __init__(self, target, folder, compiler, launcher=()):
        library, runner = build.build(target, folder, compiler), folder / "runner"
        subprocess.run([*compiler, Path(__file__).with_name("runner.cpp"), "-o", runner], check=True)
        self.process = subprocess.Popen([*launcher, runner, library], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._sizes = {}

    def address(self, tensor):
        if tensor is None:
            return None
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self._sizes[tensor.data_ptr()] = span * tensor.itemsize
        return tensor.data_ptr()

    def call(self, target, name, *arguments):
        """Buffer 0 holds the integer and pointer arguments, and then the one float."""
        words = [self._word(x) for x in (*arguments, torch.get_num_threads()) if not isinstance(x, float)]
        number = next((x for x in arguments if isinstance(x, float)), 0.0)
        structs = {ctypes.addressof(x): bytes(x) for x in arguments if isinstance(x, ctypes.Structure)}
        holders = {-1: struct.pack("8qf4x", *words, *[0] * (8 - len(words)), number), **structs}
        buffers = holders | {address: ctypes.string_at(address, size) for address, size in self._sizes.items()}
        order = {address: index for index, address in enumerate(buffers)}
        pointers = [
            _words(order[holder], 8 * position, order[value])
            for holder, content in holders.items()
            for position, (value,) in enumerate(struct.iter_unpack("q", content))
            if value > 0 and value in order
        ]
        sized = [_words(len(content)) + content for content in (f"{name}\0".encode(), *buffers.values())]
        self.process.stdin.write(
            b"".join([sized[0], _words(len(buffers)), *sized[1:], _words(len(pointers)), *pointers])
        )
        self.process.stdin.flush()
        for address, content in buffers.items():
            changed = self.process.stdout.read(len(content))
            assert len(changed) == len(content), f"{name} crashed"
            if address in self._sizes:
                ctypes.memmove(address, changed, len(changed))
        self._sizes = {}

    def _word(self, argument):
        if isinstance(argument, ctypes.Structure):
            return ctypes.addressof(argument)
        return argument if isinstance(argument, int) else self.address(argument) or 0


def _words(*values):
    return struct.pack(f"{len(values)}q", *values)
