"""The part that runs inside a training process. It loads the standard library alone."""
