CREATE TABLE tidegate_digests (
  id TEXT PRIMARY KEY,
  used_ms BIGINT NOT NULL,
  sealed TEXT NOT NULL
);
CREATE INDEX tidegate_digests_by_use ON tidegate_digests (used_ms);
