"""Pushes the catalogue by OTLP. Only `settings` can be imported without the `otlp` extra."""
