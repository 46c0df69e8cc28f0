"""Turns rank files into metrics, and serves them."""
