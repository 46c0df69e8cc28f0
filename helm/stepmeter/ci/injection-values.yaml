# Injection alone, with every setting of the container: a private image, TLS and OTLP.
image:
  repository: registry.example.com:5000/team/stepmeter
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
imagePullSecrets: [{name: team-registry}]
port: 9464
logLevel: warn
extraArgs: [--retention=120]
env:
  - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "https://collector.example.com:4318"}
  - {name: OTEL_EXPORTER_OTLP_CERTIFICATE, value: /etc/collector/ca.crt}
  - {name: OTEL_RESOURCE_ATTRIBUTES, value: "note=\"quoted\" \\ <é> {{ braces }} #1\nsecond line"}
envFrom: [{secretRef: {name: collector-headers, optional: true}}]
extraVolumes: [{name: collector-ca, configMap: {name: collector-ca, optional: true, defaultMode: 292}}]
extraVolumeMounts: [{name: collector-ca, mountPath: /etc/collector, readOnly: true}]
webConfig: {secretName: stepmeter-web}
resources:
  requests: {cpu: 0.5, memory: 268435456}
  limits: {cpu: 1, memory: 256Mi}
securityContext: {runAsUser: 1000660000, runAsGroup: null}
injection:
  enabled: true
  labels: {owner: platform}
  namespaceSelector:
    matchExpressions: [{key: kubernetes.io/metadata.name, operator: NotIn, values: [default]}]
  runLabels: [example.com/experiment]
podMonitor: {enabled: false}
prometheusRule: {enabled: false}
dashboards: {enabled: false}
