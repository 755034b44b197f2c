"""L-BFGS for a loss that returns its gradient.

torch.optim takes longer to import than a fit takes. With SciPy's L-BFGS-B, OpenBLAS's idle threads spin
against torch's: `tune` on the chess set took 9.4 CPU seconds instead of 5.2 on two cores. With OpenBLAS
limited to one thread, which SciPy has no API for, the times were equal, and held-out AP changed by +0.012
on chess and -0.004 on blood-cells.
"""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

_HISTORY_SIZE = 8
_MAX_ITERATIONS = 60
_RELATIVE_TOLERANCE = 3e-4  # a step that reduces the loss by a smaller fraction is the last

_History = deque[tuple[Tensor, Tensor, float]]  # steps, changes of the gradient, and their dot products


def minimize_loss(compute_loss: Callable[[Tensor], tuple[float, Tensor]], start: Tensor) -> Tensor:
    """Return an approximate minimiser of `compute_loss`, by L-BFGS from `start` with Armijo backtracking."""
    point, (loss, gradient) = start, compute_loss(start)
    history: _History = deque(maxlen=_HISTORY_SIZE)
    for _ in range(_MAX_ITERATIONS):
        step = -_apply_inverse_hessian(gradient, history)
        for _ in range(12):
            new_loss, new_gradient = compute_loss(point + step)
            if new_loss <= loss + 1e-4 * _compute_dot(gradient, step):
                break
            step *= 0.3
        else:
            break
        change = new_gradient - gradient
        if (curvature := _compute_dot(step, change)) > 0:  # otherwise the estimate would become indefinite
            history.append((step, change, curvature))
        has_converged = len(history) > 2 and loss - new_loss <= _RELATIVE_TOLERANCE * loss
        point, loss, gradient = point + step, new_loss, new_gradient
        if has_converged:
            break
    return point


def _apply_inverse_hessian(gradient: Tensor, history: _History) -> Tensor:
    """Return `gradient` times the inverse Hessian that `history` implies, by the two-loop recursion."""
    if not history:
        return gradient / max(_compute_dot(gradient, gradient) ** 0.5, 1.0)
    result, alphas = gradient.clone(), []
    for step, change, curvature in reversed(history):
        alphas.append(_compute_dot(step, result) / curvature)
        result.sub_(change, alpha=alphas[-1])
    _, change, curvature = history[-1]
    result *= curvature / _compute_dot(change, change)
    for (step, change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        result.add_(step, alpha=alpha - _compute_dot(change, result) / curvature)
    return result


def _compute_dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.flatten(), second.flatten()))
