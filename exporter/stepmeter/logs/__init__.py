"""Training logs: one parser per format, the report, and the follower."""
