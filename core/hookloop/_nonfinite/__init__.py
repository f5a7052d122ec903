"""The check for non-finite values, the rollback and the report."""
