# Sample rules for the proxy configurations in this directory: tidegate serve --config deploy/tidegate.yaml
rules:
  - name: login
    match: { path: /login, method: POST }
    by: ip
    limit: 5/3m
  - name: site
    by: ip
    limit: 100/1m
server:
  listen: 127.0.0.1:8080
  envoy: { listen: 127.0.0.1:8081 }
