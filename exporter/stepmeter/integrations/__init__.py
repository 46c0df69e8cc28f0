"""One module per training framework. Each imports its own framework and no other."""
