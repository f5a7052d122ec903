"""The training loop: `update.py` is one update, and `epochs.py` all that surrounds it."""
