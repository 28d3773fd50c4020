# Envoy listens on port 8000, checks each request with Tidegate on 8081, and proxies to port 3000.
# Run it with: envoy --config-path deploy/envoy.yaml
static_resources:
  listeners:
    - address:
        socket_address: { address: 127.0.0.1, port_value: 8000 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: site
                # Without this, Envoy trusts the client's X-Forwarded-For.
                use_remote_address: true
                route_config:
                  virtual_hosts:
                    - name: site
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: site }
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: site
                      # Tidegate waits for its store for half of this timeout, then applies `on_failure`.
                      timeout: 1s
                      # Fail closed: while Tidegate is down, every request gets 500. Set `false` to fail open.
                      failure_mode_deny: true
                      # One descriptor, whose entries are the attributes that Tidegate's rules use.
                      # Add any other header that the rules use: `match` and `deny` see only these entries.
                      # Without `skip_if_absent`, a request that omits the header is not checked.
                      rate_limits:
                        - actions:
                            - remote_address: {}
                            - request_headers: { header_name: ":method", descriptor_key: method }
                            - request_headers: { header_name: ":authority", descriptor_key: host, skip_if_absent: true }
                            - request_headers: { header_name: ":path", descriptor_key: path, skip_if_absent: true }
                            - request_headers: { header_name: x-api-key, descriptor_key: header.x-api-key, skip_if_absent: true }
                            - request_headers: { header_name: user-agent, descriptor_key: header.user-agent, skip_if_absent: true }
                            # These two identify a CORS preflight, which is not counted.
                            - request_headers: { header_name: origin, descriptor_key: header.origin, skip_if_absent: true }
                            - request_headers: { header_name: access-control-request-method, descriptor_key: header.access-control-request-method, skip_if_absent: true }
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: { cluster_name: tidegate }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: tidegate
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      load_assignment:
        cluster_name: tidegate
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 8081 }
    - name: site
      load_assignment:
        cluster_name: site
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 3000 }
