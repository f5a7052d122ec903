"""Training curves for TensorBoard."""

from ._plugin import TensorBoard

__all__ = ["TensorBoard"]
