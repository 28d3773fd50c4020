defaults: { match: { path: /login, method: POST } }
rules:
  # Every attempt is charged before its password is checked, and refunded unless it fails.
  - name: failures
    by: ip
    limit: 5/3m
    algorithm: sliding-window-log
    charge_on: 401
    ban: { after: 3/10m, for: [10m, 1h] }
    response: { body: "<p>Too many failed logins. Try again later.</p>" }
  # Each password check uses 19 MiB, so this limit applies across all addresses.
  - { name: hashing, by: global, limit: 16 concurrent }
