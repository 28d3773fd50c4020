# A StatefulSet rather than a Deployment, because spooled audit rows must outlive their pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tidegate
spec:
  # The autoscaler sets `replicas`; a value here would override it on each apply.
  serviceName: tidegate-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: tidegate }
  template:
    metadata:
      labels: { app.kubernetes.io/name: tidegate }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: tidegate }
      containers:
        - name: tidegate
          image: tidegate
          args: [serve, --config, /etc/tidegate/tidegate.yaml]
          envFrom:
            - secretRef: { name: tidegate }
          env:
            - { name: TIDEGATE_ENVOY_LISTEN, value: "0.0.0.0:8081" }
            - { name: TIDEGATE_LOG_FORMAT, value: json }
            # Listed explicitly so that a pod fails to start without them, instead of using per-pod defaults.
            - name: TIDEGATE_STORE
              valueFrom: { secretKeyRef: { name: tidegate, key: TIDEGATE_STORE } }
            - name: TIDEGATE_DATABASE
              valueFrom: { secretKeyRef: { name: tidegate, key: TIDEGATE_DATABASE } }
            - name: TIDEGATE_ADMIN_TOKEN
              valueFrom: { secretKeyRef: { name: tidegate, key: TIDEGATE_ADMIN_TOKEN } }
          ports:
            - { name: http, containerPort: 8080 }
            - { name: grpc, containerPort: 8081 }
          # Both routes return 200 during a Redis or database outage, so an outage removes no pod.
          startupProbe: { httpGet: { path: /health, port: http }, periodSeconds: 2, failureThreshold: 60 }
          readinessProbe: { httpGet: { path: /ready, port: http }, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 20, timeoutSeconds: 5 }
          lifecycle:
            # Requests continue to arrive until every proxy has removed the terminating pod.
            preStop: { sleep: { seconds: 5 } }
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            # Enough for the default of ten million counters in memory.
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: rules, mountPath: /etc/tidegate, readOnly: true }
            - { name: data, mountPath: /var/lib/tidegate }
      volumes:
        - { name: rules, configMap: { name: tidegate } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        # Enough for a full spool, and two copies of the counter file while it is replaced.
        resources: { requests: { storage: 3Gi } }
