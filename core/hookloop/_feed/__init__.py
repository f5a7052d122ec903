"""The source of batches: dividing data among ranks, preparing it, and seeking in it."""
