"""Steps, tokens/s and MFU of a training job, for Prometheus and OpenTelemetry."""
