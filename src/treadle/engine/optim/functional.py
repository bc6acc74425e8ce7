"""The optimizers' formulas, for one weight w and its gradient g. The torch, Keras, image and PopART adapters use these.

Each can be traced. None changes its arguments, except `decay_weight_`.
"""

import torch
from torch import Tensor

Scalar = Tensor | float
"""A hyperparameter. A number is compiled into the graph, while a 0-d tensor can change without a recompilation."""


def is_zero(value: Scalar) -> bool:
    """Return whether `value` is the number 0, so its term can be left out. False for a tensor, which may change."""
    return not isinstance(value, Tensor) and value == 0


def add_scaled(x: Tensor, factor: Scalar, y: Tensor) -> Tensor:
    """x + factor*y in one kernel. The last bit can differ from that of a separate product and sum."""
    if isinstance(factor, Tensor):
        return x.addcmul(y, factor)
    return x.add(y, alpha=factor) if factor else x


def add_l2(gradient: Tensor, weight: Tensor, strength: Scalar) -> Tensor:
    """g + strength*w: L2 decay. Unlike `decay_weight_`, it then passes through momentum and Adam's normalization."""
    return gradient if is_zero(strength) else gradient + strength * weight


def decay_weight_(weight: Tensor, factor: Scalar) -> Tensor:
    """w *= factor: decoupled weight decay. factor is 1 - lr*decay in AdamW, and 1 - decay in `treadle.keras`'s SGDW."""
    return weight.mul_(factor) if isinstance(factor, Tensor) or factor != 1 else weight


def momentum(velocity: Tensor, update: Tensor, decay: Scalar, gain: Scalar = 1) -> Tensor:
    """decay*velocity + gain*update. `update` is g in torch, but lr*g in TensorFlow, where a new lr acts gradually."""
    return add_scaled(velocity * decay, gain, update)


def moving_average(average: Tensor, value: Tensor, decay: Scalar) -> Tensor:
    """decay*average + (1 - decay)*value, as in Adam's moments of g and g², and in RMSProp's mean of g²."""
    return momentum(average, value, decay, 1 - decay)


def rms_normalize(update: Tensor, mean_square: Tensor, eps: Scalar, eps_inside: bool = False) -> Tensor:
    """update / (sqrt(mean_square) + eps), as in Adam. `eps_inside` moves eps under the root, as in TF's RMSProp."""
    return update / ((mean_square + eps).sqrt() if eps_inside else mean_square.sqrt() + eps)


def lars_update(gradient: Tensor, weight: Tensor, decay: Scalar, eeta: Scalar, eps: Scalar) -> Tensor:
    """q*(g + decay*w), where q = eeta*|w| / (|g| + decay*|w| + eps), or 1 if a norm is 0. Momentum comes afterwards."""
    weight_norm, gradient_norm = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(gradient)
    ratio = eeta * weight_norm / (gradient_norm + decay * weight_norm + eps)
    return ratio.where((weight_norm > 0) & (gradient_norm > 0), 1) * add_l2(gradient, weight, decay)


def lamb_trust_ratio(update: Tensor, weight: Tensor, max_weight_norm: Scalar) -> Tensor:
    """min(|w|, max_weight_norm) / |update|, or 1 if either is 0. Unlike LARS's q, it measures Adam's update, not g."""
    weight_norm, update_norm = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(update)
    weight_norm = weight_norm.clamp(max=max_weight_norm)
    return torch.where((weight_norm == 0) | (update_norm == 0), 1, weight_norm / update_norm)


def orthogonalise(matrix: Tensor, steps: int = 5) -> Tensor:
    """Bring a matrix's singular values near 1, by Muon's quintic Newton-Schulz iteration (Jordan et al., 2024)."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T, steps).T
    x = matrix / torch.linalg.vector_norm(matrix).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """limit / max(norm, limit): the factor of global-norm clipping in Keras and PopART. torch's adds 1e-6 to `norm`."""
    return limit / norm.clamp(min=limit)
