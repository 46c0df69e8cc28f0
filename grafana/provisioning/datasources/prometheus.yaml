apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    isDefault: true
    jsonData:
      # The scrape interval. Grafana derives $__rate_interval from it, and graphs are empty if it is too low.
      timeInterval: 15s
