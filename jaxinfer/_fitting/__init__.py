"""Fitting machinery that all models share."""

from jaxinfer._fitting.driver import ConvergenceWarning, Fit, Schedule, Update, iterate, schedule

__all__ = ["ConvergenceWarning", "Fit", "Schedule", "Update", "iterate", "schedule"]
