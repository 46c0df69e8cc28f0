"""A small real training job, for `stepmeter demo`."""
