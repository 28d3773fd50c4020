CREATE TABLE tidegate_audit (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  at_ms BIGINT NOT NULL,
  stream BIGINT NOT NULL,
  complete BIGINT NOT NULL,
  client TEXT NOT NULL,
  rule TEXT NOT NULL,
  outcome TEXT NOT NULL,
  times BIGINT NOT NULL,
  request TEXT NOT NULL
);
CREATE INDEX tidegate_audit_by_stream ON tidegate_audit (stream, at_ms);
CREATE INDEX tidegate_audit_by_time ON tidegate_audit (complete, at_ms);

CREATE TABLE tidegate_audit_totals (
  client TEXT PRIMARY KEY,
  requests BIGINT NOT NULL,
  refused BIGINT NOT NULL
) WITHOUT ROWID;

CREATE TABLE tidegate_audit_writers (name TEXT PRIMARY KEY, amount BIGINT NOT NULL) WITHOUT ROWID;

CREATE TABLE tidegate_subjects (
  digest TEXT PRIMARY KEY,
  revision BIGINT NOT NULL UNIQUE,
  attribute TEXT NOT NULL,
  shown TEXT NOT NULL,
  terms TEXT NOT NULL
) WITHOUT ROWID;

CREATE TABLE tidegate_revisions (name TEXT PRIMARY KEY, amount BIGINT NOT NULL) WITHOUT ROWID;
