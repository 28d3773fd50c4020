store:
  url: ${REDIS_URL:-memory}
  # Fail closed: delaying or skipping a request is preferable to exceeding the site's limit.
  timeout: 5s
  on_failure: refuse
rules:
  - name: pace
    by: host
    algorithm: leaky-bucket
    # The burst is the queue length: up to 16 processes wait in order of arrival.
    limit: ${CRAWL_RATE:-1/1s} burst 16
