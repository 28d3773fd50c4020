# Everything under /api is limited, with a separate limit for each key and endpoint.
exempt: [{ path: /**/*.css }]
rules:
  - name: api
    match: { path: /api/** }
    # Changing the plan is not limited, and requires no key.
    except: [{ path: /api/plan, method: PUT }]
    by: [header.x-api-key, route]
    limit: 3/1h
