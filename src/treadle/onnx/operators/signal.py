"""Fourier transforms. The last axis holds a real part and, if it has a size of 2, an imaginary one."""

import torch
from torch import Tensor

from treadle.onnx.registry import operator


@operator("DFT")
def dft(x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int) -> Tensor:
    upcast, axis = x.to(torch.promote_types(x.dtype, torch.float32)), range(x.ndim)[-2 if axis is None else axis]
    signal = upcast[..., 0] if x.shape[-1] == 1 else torch.complex(upcast[..., 0], upcast[..., 1])
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis).unsqueeze(-1).to(x.dtype)
    function = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(function(signal, length, axis).resolve_conj()).to(x.dtype)


@operator("STFT")
def stft(x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int) -> Tensor:
    """Short-time Fourier transform. `x` may be 2-D, because PyTorch's exporter omits a real signal's last axis."""
    x = x.unsqueeze(-1) if x.ndim == 2 else x
    frames = x.unfold(1, length or (x.shape[1] if window is None else len(window)), step).mT
    return dft(frames if window is None else frames * window[:, None], inverse=0, onesided=onesided)
