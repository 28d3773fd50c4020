apiVersion: v1
kind: Service
metadata:
  name: tidegate
spec:
  selector: { app.kubernetes.io/name: tidegate }
  ports:
    - { name: http, port: 8080, targetPort: http }
    - { name: grpc, port: 8081, targetPort: grpc }
---
# A headless Service, for clients such as Envoy that do their own load balancing.
apiVersion: v1
kind: Service
metadata:
  name: tidegate-pods
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: tidegate }
  ports:
    - { name: http, port: 8080, targetPort: http }
    - { name: grpc, port: 8081, targetPort: grpc }
