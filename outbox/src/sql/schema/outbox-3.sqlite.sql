
-- Events that wait for their time. The relay moves each to the outbox when it falls due.
CREATE TABLE IF NOT EXISTS {table_delayed} (
    id               INTEGER PRIMARY KEY AUTOINCREMENT,
    event_id         TEXT NOT NULL COLLATE NOCASE UNIQUE DEFAULT (lower(
        hex(randomblob(4)) || '-' || hex(randomblob(2)) || '-4' || substr(hex(randomblob(2)), 2) || '-' ||
        substr('89ab', 1 + (random() & 3), 1) || substr(hex(randomblob(2)), 2) || '-' || hex(randomblob(6))
    )),
    topic            TEXT NOT NULL,
    record_key       BLOB,
    record_value     BLOB,
    headers          TEXT,
    record_partition INTEGER CHECK (typeof(record_partition) IN ('integer', 'null')),
    record_timestamp INTEGER CHECK (typeof(record_timestamp) IN ('integer', 'null')),
    due_at_ms        INTEGER NOT NULL,
    created_at_ms    INTEGER NOT NULL DEFAULT (round((julianday('now') - 2440587.5) * 86400000)),
    falls_due_ms     INTEGER GENERATED ALWAYS AS (CAST(round(max(due_at_ms, created_at_ms)) AS INTEGER)) STORED,
    CONSTRAINT {name_due_in_ms} CHECK (due_at_ms BETWEEN 100000000000 AND 9999999999999)
);
CREATE INDEX IF NOT EXISTS {name_due_index} ON {table_delayed} (falls_due_ms, id);
