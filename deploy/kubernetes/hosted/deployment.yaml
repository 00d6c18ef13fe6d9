# The sidecar hosts an 8B model on vLLM. Build the image with EXTRAS=[vllm].
apiVersion: apps/v1
kind: Deployment
metadata:
  name: guard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: guard}
  template:
    spec:
      containers:
        - name: guard
          image: guard:vllm
          env:
            - {name: GUARD_ENGINE, value: vllm}
            - {name: GUARD_PRECISION, value: bfloat16}
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
