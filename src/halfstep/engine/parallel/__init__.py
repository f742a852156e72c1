"""Running on several processes: starting them, keeping them together, and sharing out the work."""
