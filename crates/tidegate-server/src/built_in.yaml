# Tidegate's rules. A running server reloads this file when it changes.
# `tidegate validate` checks it, and `tidegate replay access.log` tests it against recorded traffic.

# Requests that are allowed without being counted, and requests that are always refused.
# exempt: [{ path: /health/** }, { ip: 10.0.0.0/8 }]
# deny: [{ user: mallory }]

rules:
  # Every rule that matches applies, but within a group only the first.
  - name: login
    group: by-key
    match: { key: "*/login*" }
    by: key # one counter for each value; or ip, user, header.x-api-key, global ...
    limit: 5/3m # or a list of limits that all apply: [1/3s, 10/1m]
    algorithm: fixed-window

  - name: search
    group: by-key
    match: { key: "*/search*" }
    by: key
    limit: 100/1m
    algorithm: fixed-window

  - name: default
    group: by-key
    by: key
    limit: 50/1m
    algorithm: fixed-window

  # These apply only to a check that names them: {"key": "alice", "rule": "token-bucket"}
  - name: token-bucket
    match: by-name
    by: key
    limit: 10/1s
    refill: interval
    audit: all # log every decision; by default only refusals are

  - name: sliding-window
    match: by-name
    by: key
    limit: 20/60s
    algorithm: sliding-window-log
    audit: all

# To share counters between servers.
# store: { url: "redis://127.0.0.1:6379" }

# To share the audit log and customers' plans, which are otherwise in the data directory.
# database: "postgres://tidegate@127.0.0.1/tidegate"

# To serve other machines, listen beyond loopback and authorize the clients.
# server:
#   listen: 0.0.0.0:8080
#   clients: { networks: [10.0.0.0/8], tokens: ["${CLIENT_TOKEN}"] }
