# The Prometheus of compose.yaml. Add the sidecar of each other host to the targets.
global:
  scrape_interval: 15s # keep equal to timeInterval in provisioning/datasources/prometheus.yaml
rule_files:
  - rules/stepmeter.yaml
scrape_configs:
  - job_name: stepmeter
    static_configs:
      - targets: ["127.0.0.1:19464"]
