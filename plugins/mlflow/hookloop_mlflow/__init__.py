"""Tracking with MLflow."""

from ._plugin import MLflow

__all__ = ["MLflow"]
