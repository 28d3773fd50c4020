# Scales the pods with KEDA, which divides the total by the threshold.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tidegate
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: tidegate }
  # Do not scale to zero: no pod would report the metric that triggers a scale-up.
  minReplicaCount: 2
  maxReplicaCount: 10
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: sum(tidegate_decisions_per_second{job="tidegate"})
        threshold: "20000"
