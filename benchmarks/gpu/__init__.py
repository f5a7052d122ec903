"""`make check-gpu`: the verdict of a real device, in one report."""
