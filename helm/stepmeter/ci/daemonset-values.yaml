# One stepmeter for each node, behind TLS.
fullnameOverride: node-meter
imagePullSecrets: [{name: team-registry}]
webConfig: {secretName: stepmeter-web}
daemonSet:
  enabled: true
  podLabels: {team: platform}
  podAnnotations: {example.com/owner: platform}
  podSecurityContext: {supplementalGroups: [2000]}
  serviceAccountName: stepmeter
  priorityClassName: system-node-critical
  nodeSelector: {nvidia.com/gpu.present: "true"}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: In, values: [training]}]}]
  updateStrategy: {rollingUpdate: {maxUnavailable: 10%}}
podMonitor:
  endpoint:
    scheme: https
    tlsConfig: {serverName: stepmeter, ca: {secret: {name: stepmeter-web, key: ca.crt}}}
