CREATE TABLE signing_key (
    id INT NOT NULL PRIMARY KEY CHECK (id = 1),
    secret VARBINARY(32) NOT NULL
);
