apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: example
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
      protocolVersion: v2
      # A folder of .mar files, or one that holds config/config.properties and model-store/.
      storageUri: pvc://models/example
      # The port opens before the models load, so a slow load needs no startup probe.
      livenessProbe:
        httpGet:
          path: /v2/health/live
          port: 8080
        initialDelaySeconds: 10
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 3
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
