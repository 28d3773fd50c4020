# The first three attempts are immediate. The next ones wait 1 s, 2 s, 4 s and so on.
rules:
  - name: send-code
    by: user
    limit: 3/1s
    algorithm: backoff
