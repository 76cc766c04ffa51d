# Scales workers.yaml to the number of workers that the load needs. It needs KEDA, and a Prometheus.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: baton-workers
spec:
  scaleTargetRef: {name: baton-workers}
  minReplicaCount: 2
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:  # slowly, since a worker takes minutes to come back
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 60}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # Each gateway reports the whole fleet's need, so this is no sum.
        query: max(baton:needed_workers{model_name="Qwen/Qwen3-32B"})
        threshold: "1"
        ignoreNullValues: "false"  # a missing series must not read as no load
