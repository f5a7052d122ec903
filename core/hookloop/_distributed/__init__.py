"""Several ranks: the process group, and replicas through DDP."""
