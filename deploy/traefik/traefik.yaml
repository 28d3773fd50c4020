# Traefik listens on port 8000, checks each request with Tidegate on 8080, and proxies to port 3000.
# Run it in this directory with: traefik --configFile traefik.yaml
entryPoints:
  web:
    address: 127.0.0.1:8000
providers:
  file:
    filename: routes.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false
