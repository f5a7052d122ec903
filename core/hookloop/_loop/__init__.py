"""The training loop: `update.py` is one update, and `epochs.py` is all that surrounds it."""
