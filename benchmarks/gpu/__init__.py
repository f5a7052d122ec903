"""`make check-gpu`: checks and timings on a real device, in one report."""
