# Finds the sidecars whose --targets.file is in /shared/stepmeter/targets.
global:
  scrape_interval: 15s
scrape_configs:
  - job_name: stepmeter
    file_sd_configs:
      - files: [/shared/stepmeter/targets/*.json]
        # A network file system does not tell Prometheus of changes, and the default is 5 minutes.
        refresh_interval: 15s
