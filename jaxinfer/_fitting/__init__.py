"""Fitting machinery that all models share."""

from jaxinfer._fitting.driver import ConvergenceWarning, Fit, Race, Schedule, Update, iterate, schedule

__all__ = ["ConvergenceWarning", "Fit", "Race", "Schedule", "Update", "iterate", "schedule"]
