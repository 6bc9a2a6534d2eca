-- Semel's inbox, schema version 1.

-- A receipt for each handled record at or past its partition's floor.
CREATE TABLE IF NOT EXISTS {table} (
    group_id         text NOT NULL,
    topic            text NOT NULL,
    record_partition bigint NOT NULL,
    record_offset    bigint NOT NULL,
    attempt          bigint NOT NULL,
    PRIMARY KEY (group_id, topic, record_partition, record_offset)
);

-- Every record below floor_offset is handled. It is null until the starting point is known.
CREATE TABLE IF NOT EXISTS {table_floors} (
    group_id         text NOT NULL,
    topic            text NOT NULL,
    record_partition bigint NOT NULL,
    floor_offset     bigint,
    topic_id         text,
    PRIMARY KEY (group_id, topic, record_partition)
);

-- The SHA-256 of each `id` header seen, if deduplication is on.
CREATE TABLE IF NOT EXISTS {table_ids} (
    group_id text NOT NULL,
    id_hash  text NOT NULL,
    seen_at  bigint NOT NULL,
    PRIMARY KEY (group_id, id_hash)
);
CREATE INDEX IF NOT EXISTS {name_index} ON {table_ids} (group_id, seen_at);

CREATE TABLE IF NOT EXISTS {table_control} (
    singleton      integer PRIMARY KEY CHECK (singleton = 1),
    schema_version bigint NOT NULL
);
INSERT INTO {table_control} (singleton, schema_version) VALUES (1, 1) ON CONFLICT DO NOTHING;
