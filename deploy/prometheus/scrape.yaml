# Discovers the pods of deploy/kubernetes, with the labels that the alerts and the autoscalers use.
# Prometheus must be in TIDEGATE_CLIENT_NETWORKS.
scrape_configs:
  - job_name: tidegate
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        namespaces: { names: [tidegate] }
        selectors: [{ role: pod, label: app.kubernetes.io/name=tidegate }]
    relabel_configs:
      - { source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep }
      - { source_labels: [__meta_kubernetes_namespace], target_label: namespace }
      - { source_labels: [__meta_kubernetes_pod_name], target_label: pod }
