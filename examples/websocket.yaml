rules:
  - { name: connections, match: { path: /echo }, by: ip, limit: 2 concurrent }
  # Keyed by address instead of by connection, so that reconnecting does not reset the limit.
  - { name: messages, match: by-name, by: ip, limit: 5/1s }
