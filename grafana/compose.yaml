# Prometheus and Grafana with the rules and dashboards loaded: docker compose -f grafana/compose.yaml up
#
# Both share the host's network, so that Prometheus reaches a sidecar that listens on 127.0.0.1 alone,
# and both listen on 127.0.0.1 alone themselves.
name: stepmeter
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/stepmeter/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yaml:/etc/stepmeter/prometheus.yaml:ro
      - ./rules:/etc/stepmeter/rules:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:13.2.3
    network_mode: host
    depends_on: [prometheus]
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SERVER_HTTP_PORT: "3000"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/stepmeter/dashboards/stepmeter-fleet.json
    volumes:
      - ./provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/stepmeter/dashboards:ro
      - grafana:/var/lib/grafana
volumes:
  prometheus:
  grafana:
