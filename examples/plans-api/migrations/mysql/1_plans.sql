CREATE TABLE plans (
    id VARCHAR(36) NOT NULL PRIMARY KEY,
    name VARCHAR(64) NOT NULL UNIQUE,
    limit_per_hour BIGINT NOT NULL CHECK (limit_per_hour >= 0)
) CHARACTER SET utf8mb4;

INSERT INTO plans (id, name, limit_per_hour) VALUES
    ('0d0fe47c-a7df-45d7-b597-13ca5a9bd3ea', 'FREE', 20),
    ('9dfe5904-2d20-4329-8c2d-292c92feabbc', 'BUSINESS', 40),
    ('777cf17c-6d01-4592-986b-96de9bc23b09', 'PROFESSIONAL', 100);
