"""Speed against a hand-written loop and other trainers: `python -m benchmarks`. See docs/speed.md."""
