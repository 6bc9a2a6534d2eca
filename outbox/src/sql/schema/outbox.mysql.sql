-- Semel's outbox, schema version 1.

CREATE TABLE IF NOT EXISTS {table} (
    id               BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    event_id         CHAR(36) NOT NULL DEFAULT (UUID()),
    topic            VARCHAR(255) NOT NULL,
    record_key       LONGBLOB,
    record_value     LONGBLOB,
    headers          LONGTEXT,
    record_partition INT,
    record_timestamp BIGINT,
    created_at       DATETIME(3) NOT NULL DEFAULT (UTC_TIMESTAMP(3))
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {table_parked} (
    id               BIGINT NOT NULL PRIMARY KEY,
    event_id         CHAR(36) NOT NULL,
    topic            VARCHAR(255) NOT NULL,
    record_key       LONGBLOB,
    record_value     LONGBLOB,
    headers          LONGTEXT,
    record_partition INT,
    record_timestamp BIGINT,
    created_at       DATETIME(3) NOT NULL,
    lane             BIGINT,
    reason           TEXT,
    INDEX {name_index} (lane, id)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {table_manifests} (
    batch_number BIGINT NOT NULL PRIMARY KEY,
    token        BIGINT NOT NULL,
    ids          LONGTEXT NOT NULL
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

CREATE TABLE IF NOT EXISTS {table_control} (
    singleton      INT NOT NULL PRIMARY KEY CHECK (singleton = 1),
    schema_version BIGINT NOT NULL,
    relay_id       CHAR(36) NOT NULL DEFAULT (UUID()),
    owner_token    BIGINT,
    lease_until    BIGINT NOT NULL DEFAULT 0,
    settled_number BIGINT NOT NULL DEFAULT 0,
    settled_token  BIGINT NOT NULL DEFAULT 0,
    revision       BIGINT NOT NULL DEFAULT 0,
    halt           TEXT
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
INSERT IGNORE INTO {table_control} (singleton, schema_version) VALUES (1, 1);
