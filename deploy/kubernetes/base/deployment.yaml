apiVersion: apps/v1
kind: Deployment
metadata:
  name: guard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: guard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: guard}
    spec:
      # A Service named guard would otherwise add GUARD_* variables of its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # past the drain timeout
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: guard
          image: guard
          env:
            - {name: GUARD_MODEL, value: /models/model}
            - {name: GUARD_BUNDLE, value: /models/bundle}
            - {name: GUARD_LOG, value: "-"}
            - {name: HF_HOME, value: /models/huggingface} # holds the classifier
            - {name: HF_HUB_OFFLINE, value: "1"}
            - name: GUARD_API_KEY
              valueFrom:
                secretKeyRef: {name: guard, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: scratch, mountPath: /data, subPath: data}
            - {name: scratch, mountPath: /tmp, subPath: tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: guard-models}
        - name: scratch
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
