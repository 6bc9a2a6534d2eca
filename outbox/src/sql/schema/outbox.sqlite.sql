-- Semel's outbox, schema version 1.

-- Without AUTOINCREMENT, SQLite would give a deleted row's id to a new one.
CREATE TABLE IF NOT EXISTS {table} (
    id               INTEGER PRIMARY KEY AUTOINCREMENT,
    event_id         TEXT NOT NULL DEFAULT (lower(
        hex(randomblob(4)) || '-' || hex(randomblob(2)) || '-4' || substr(hex(randomblob(2)), 2) || '-' ||
        substr('89ab', 1 + (random() & 3), 1) || substr(hex(randomblob(2)), 2) || '-' || hex(randomblob(6))
    )),
    topic            TEXT NOT NULL,
    record_key       BLOB,
    record_value     BLOB,
    headers          TEXT,
    record_partition INTEGER CHECK (typeof(record_partition) IN ('integer', 'null')),
    record_timestamp INTEGER CHECK (typeof(record_timestamp) IN ('integer', 'null')),
    created_at       TEXT NOT NULL DEFAULT (strftime('%Y-%m-%d %H:%M:%f', 'now'))
);

CREATE TABLE IF NOT EXISTS {table_parked} (
    id               INTEGER PRIMARY KEY,
    event_id         TEXT NOT NULL,
    topic            TEXT NOT NULL,
    record_key       BLOB,
    record_value     BLOB,
    headers          TEXT,
    record_partition INTEGER,
    record_timestamp INTEGER,
    created_at       TEXT NOT NULL,
    lane             INTEGER,
    reason           TEXT
);
CREATE INDEX IF NOT EXISTS {name_index} ON {table_parked} (lane, id);

CREATE TABLE IF NOT EXISTS {table_manifests} (
    batch_number INTEGER PRIMARY KEY,
    token        INTEGER NOT NULL,
    ids          TEXT NOT NULL
);

CREATE TABLE IF NOT EXISTS {table_control} (
    singleton      INTEGER PRIMARY KEY CHECK (singleton = 1),
    schema_version INTEGER NOT NULL,
    relay_id       TEXT NOT NULL DEFAULT (lower(hex(randomblob(16)))),
    owner_token    INTEGER,
    lease_until    INTEGER NOT NULL DEFAULT 0,
    settled_number INTEGER NOT NULL DEFAULT 0,
    settled_token  INTEGER NOT NULL DEFAULT 0,
    revision       INTEGER NOT NULL DEFAULT 0,
    halt           TEXT
);
INSERT INTO {table_control} (singleton, schema_version) VALUES (1, 1) ON CONFLICT DO NOTHING;
