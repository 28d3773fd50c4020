# Initial rules for Compose, Kubernetes and systemd. Running servers reload this file when it changes.
rules:
  - name: login
    match: { path: /login, method: POST }
    by: ip
    limit: 5/3m
    algorithm: sliding-window-log
  - name: default
    by: key
    missing: ip
    limit: 100/1m
