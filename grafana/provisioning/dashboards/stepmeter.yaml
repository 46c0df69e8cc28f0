apiVersion: 1
providers:
  - name: stepmeter
    folder: Stepmeter
    type: file
    options:
      path: /etc/stepmeter/dashboards
