# Scales on each pod's decisions per second. It requires prometheus-adapter,
# with the rule in adapter-rule.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tidegate
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: tidegate }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: { name: tidegate_decisions_per_second }
        target: { type: AverageValue, averageValue: "20000" }
