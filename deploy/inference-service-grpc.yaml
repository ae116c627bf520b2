apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: example-grpc
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 5
    scaleMetric: concurrency
    scaleTarget: 16
    model:
      runtime: torchserve-envelopes
      modelFormat:
        name: pytorch
      protocolVersion: grpc-v2
      # A folder of .mar files, or one that holds config/config.properties and model-store/.
      storageUri: pvc://models/example
      ports:
        - name: h2c
          containerPort: 8081
      # Knative would move an httpGet liveness probe to the port above, where it would always fail.
      livenessProbe:
        exec:
          command:
            - python
            - -c
            - from urllib.request import *; build_opener(ProxyHandler({})).open("http://127.0.0.1:8080/v2/health/live")
        initialDelaySeconds: 10
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 3
      # This one keeps its port.
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
