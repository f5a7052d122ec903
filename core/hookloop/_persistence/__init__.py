"""What is saved, checkpoint files, the run directory and the metrics file."""
