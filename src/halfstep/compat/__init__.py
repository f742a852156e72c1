"""Other toolkits' files. Their names for things appear nowhere else."""
