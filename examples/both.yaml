# Everything is limited, and a route with a limit of its own is charged by that limit alone.
rules:
  # A route's limit can be defined here, before the general rule in the same group ...
  - name: export
    group: routes
    match: { path: /api/export }
    by: cookie.session
    missing: ip
    limit: 1/1h
  - name: general
    group: routes
    # ... or on its handler.
    except: [{ path: /login, method: POST }]
    by: cookie.session
    missing: ip
    limit: 3/1h
