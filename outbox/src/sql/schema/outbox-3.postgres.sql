
-- Events that wait for their time. The relay moves each to the outbox when it falls due.
CREATE TABLE IF NOT EXISTS {table_delayed} (
    id               bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    event_id         uuid NOT NULL DEFAULT gen_random_uuid() UNIQUE,
    topic            text NOT NULL,
    record_key       bytea,
    record_value     bytea,
    headers          text,
    record_partition integer,
    record_timestamp bigint,
    due_at_ms        bigint NOT NULL,
    created_at_ms    bigint NOT NULL DEFAULT ceil(extract(epoch FROM clock_timestamp()) * 1000),
    falls_due_ms     bigint NOT NULL GENERATED ALWAYS AS (greatest(due_at_ms, created_at_ms)) STORED,
    CONSTRAINT {name_due_in_ms} CHECK (due_at_ms BETWEEN 100000000000 AND 9999999999999)
) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE INDEX IF NOT EXISTS {name_due_index} ON {table_delayed} (falls_due_ms, id);
