http:
  middlewares:
    # Fail closed: while Tidegate is down, every request gets 500.
    tidegate:
      forwardAuth:
        address: http://127.0.0.1:8080/auth
        # With `true`, any peer in the entry point's `trustedIPs` can also set the forwarded path.
        trustForwardHeader: false
        # For an allowed request, Traefik can send these headers only to the upstream, not to the client.
        authResponseHeadersRegex: (?i)^(x-)?rate-?limit
  routers:
    site:
      rule: PathPrefix(`/`)
      middlewares: [tidegate]
      service: site
  services:
    site:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
