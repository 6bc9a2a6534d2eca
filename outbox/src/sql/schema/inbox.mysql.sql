-- Semel's inbox, schema version 1.

-- A receipt for each handled record at or past its partition's floor.
CREATE TABLE IF NOT EXISTS {table} (
    group_id         VARBINARY(255) NOT NULL,
    topic            VARBINARY(255) NOT NULL,
    record_partition BIGINT NOT NULL,
    record_offset    BIGINT NOT NULL,
    attempt          BIGINT NOT NULL,
    PRIMARY KEY (group_id, topic, record_partition, record_offset)
) ENGINE = InnoDB;

-- Every record below floor_offset is handled. It is null until the starting point is known.
CREATE TABLE IF NOT EXISTS {table_floors} (
    group_id         VARBINARY(255) NOT NULL,
    topic            VARBINARY(255) NOT NULL,
    record_partition BIGINT NOT NULL,
    floor_offset     BIGINT,
    topic_id         VARBINARY(32),
    PRIMARY KEY (group_id, topic, record_partition)
) ENGINE = InnoDB;

-- The SHA-256 of each `id` header seen, if deduplication is on.
CREATE TABLE IF NOT EXISTS {table_ids} (
    group_id VARBINARY(255) NOT NULL,
    id_hash  VARBINARY(64) NOT NULL,
    seen_at  BIGINT NOT NULL,
    PRIMARY KEY (group_id, id_hash),
    INDEX {name_index} (group_id, seen_at)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS {table_control} (
    singleton      INT NOT NULL PRIMARY KEY CHECK (singleton = 1),
    schema_version BIGINT NOT NULL
) ENGINE = InnoDB;
INSERT IGNORE INTO {table_control} (singleton, schema_version) VALUES (1, 1);
