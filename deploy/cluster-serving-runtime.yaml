apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: torchserve-envelopes
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    # Chosen by name only, so that installing it moves no service off KServe's own TorchServe runtime.
    - name: pytorch
      version: "1"
      autoSelect: false
  protocolVersions: [v1, v2, grpc-v2]
  containers:
    - name: kserve-container
      image: torchserve-envelopes:0.2.0 # built from deploy/Dockerfile; put your registry in front
      args:
        - --model-store=/mnt/models
        - --host=0.0.0.0
        - --http-port=8080
        - --grpc-port=8081
        # Sized for the memory limit below, since reading a JSON body can take twenty times its size.
        - --max-bytes=64MiB
        - --max-pending-bytes=256MiB
        # Kubernetes may send requests for a few seconds after it has told a pod to stop.
        - --shutdown-delay=5
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seccompProfile:
          type: RuntimeDefault
      resources:
        requests:
          cpu: "2"
          memory: 2Gi
        limits:
          cpu: "2"
          memory: 4Gi
