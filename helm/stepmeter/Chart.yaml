apiVersion: v2
name: stepmeter
description: Steps, tokens/s and MFU of training jobs, for Prometheus and OpenTelemetry.
type: application
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [prometheus, exporter, opentelemetry, training, mfu]
