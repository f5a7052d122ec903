"""Calling the recipe's step function: its turns, the pieces of a batch, and what its result counts."""
