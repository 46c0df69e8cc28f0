"""Step times from the logs that trainers print."""
