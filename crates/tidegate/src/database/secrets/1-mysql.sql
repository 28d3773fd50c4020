CREATE TABLE IF NOT EXISTS tidegate_digests (
  id VARBINARY(32) PRIMARY KEY,
  used_ms BIGINT NOT NULL,
  sealed BLOB NOT NULL,
  INDEX tidegate_digests_by_use (used_ms)
) ENGINE = InnoDB;
