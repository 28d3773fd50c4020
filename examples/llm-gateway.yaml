# The rules are checked atomically, so a request that one refuses is charged to none.
defaults: { by: header.x-api-key }
rules:
  # Without a constant cost, this would count tokens too.
  - { name: requests, cost: 1, limit: 20/1m }
  - { name: tokens, limit: 1000/1m }
  - { name: streams, limit: 2 concurrent }
