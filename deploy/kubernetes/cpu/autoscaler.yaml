# Scales on CPU utilization, which needs only metrics-server.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tidegate
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: tidegate }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
