store:
  prefix: plans-api
response:
  headers: bucket4j
rules:
  - name: registration
    match: { path: /api/v1/user }
    by: ip
    limit: 20/1m
    algorithm: sliding-window-log
    response: { message: Too many registrations from your address. }

  - name: login
    match: { path: /api/v1/auth/login }
    by: ip
    limit: 10/1m
    algorithm: sliding-window-log
    response: { message: Too many attempts to log in from your address. }

  - name: jokes
    match: { path: /api/v1/joke }
    by: user
    # Each account's limit comes from the plans table. This applies if the lookup fails.
    limit: 20/1h
    refill: interval
    response: { message: API request limit linked to your current plan has been exhausted. }
