# NOT TESTED on a cluster. This adds the filter and the descriptor of envoy.yaml, which is tested,
# to Istio's ingress gateway.
#
# It requires the Service in kubernetes/, with the gateway's pods in TIDEGATE_CLIENT_NETWORKS.
# Behind a load balancer, set `gatewayTopology.numTrustedProxies` or `externalTrafficPolicy: Local`,
# or every client has the load balancer's address.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: tidegate
  namespace: istio-system
spec:
  workloadSelector:
    labels:
      istio: ingressgateway
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter:
                name: envoy.filters.http.router
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: site
            timeout: 1s
            failure_mode_deny: true
            rate_limits:
              - actions:
                  - remote_address: {}
                  - request_headers: { header_name: ":method", descriptor_key: method }
                  - request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                  - request_headers: { header_name: ":path", descriptor_key: path, skip_if_absent: true }
                  - request_headers: { header_name: x-api-key, descriptor_key: header.x-api-key, skip_if_absent: true }
                  - request_headers: { header_name: user-agent, descriptor_key: header.user-agent, skip_if_absent: true }
                  - request_headers: { header_name: origin, descriptor_key: header.origin, skip_if_absent: true }
                  - request_headers: { header_name: access-control-request-method, descriptor_key: header.access-control-request-method, skip_if_absent: true }
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  cluster_name: outbound|8081||tidegate.tidegate.svc.cluster.local
                  authority: tidegate.tidegate.svc.cluster.local
