"""Evaluation and forward passes."""
