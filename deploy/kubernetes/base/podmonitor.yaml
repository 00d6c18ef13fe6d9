apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: guard # the job becomes NAMESPACE/guard, which the rules match
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: guard}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
