"""Fitting machinery that all models share."""

from jaxinfer._fitting.driver import (
    ConvergenceWarning,
    Fit,
    Race,
    Schedule,
    Update,
    closed_form,
    iterate,
    schedule,
    warn_unless_converged,
    with_result,
)
from jaxinfer._fitting.gaps import closed_unless, without_history

__all__ = [
    "ConvergenceWarning",
    "Fit",
    "Race",
    "Schedule",
    "Update",
    "closed_form",
    "closed_unless",
    "iterate",
    "schedule",
    "warn_unless_converged",
    "with_result",
    "without_history",
]
