-- With free space in each page, an update that does not change expires_ms touches no index.
CREATE TABLE tidegate_counters (
  id UUID PRIMARY KEY,
  state BYTEA NOT NULL,
  expires_ms BIGINT NOT NULL
) WITH (fillfactor = 70);
CREATE INDEX tidegate_counters_by_expiry ON tidegate_counters (expires_ms);

CREATE TABLE tidegate_secrets (prefix TEXT PRIMARY KEY, secret TEXT NOT NULL);
