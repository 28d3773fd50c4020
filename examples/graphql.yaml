defaults: { by: ip }
rules:
  # A query costs one unit for each field that it can return.
  - { name: query-cost, match: by-name, limit: 100/1m }
  # Any field can be given a limit here, with no change to its resolver.
  - { name: search, match: { field: Query.search }, limit: 2/1m }
