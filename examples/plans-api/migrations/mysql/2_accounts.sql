CREATE TABLE accounts (
    id VARCHAR(36) NOT NULL PRIMARY KEY,
    -- The default collation ignores accents, and would make one account of two addresses.
    email VARCHAR(254) COLLATE utf8mb4_bin NOT NULL UNIQUE,
    password_hash VARCHAR(255) NOT NULL,
    plan_id VARCHAR(36) NOT NULL,
    FOREIGN KEY (plan_id) REFERENCES plans (id)
) CHARACTER SET utf8mb4;
