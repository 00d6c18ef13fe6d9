apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: guard-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
