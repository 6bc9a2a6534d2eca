-- Semel's outbox, schema version 1.

-- Rows are published in the order of their ids, which needs a sequence with CACHE 1.
CREATE TABLE IF NOT EXISTS {table} (
    id               bigint GENERATED ALWAYS AS IDENTITY (CACHE 1) PRIMARY KEY,
    event_id         uuid NOT NULL DEFAULT gen_random_uuid(),
    topic            text NOT NULL,
    record_key       bytea,
    record_value     bytea,
    headers          text,
    record_partition integer,
    record_timestamp bigint,
    created_at       timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE TABLE IF NOT EXISTS {table_parked} (
    id               bigint PRIMARY KEY,
    event_id         uuid NOT NULL,
    topic            text NOT NULL,
    record_key       bytea,
    record_value     bytea,
    headers          text,
    record_partition integer,
    record_timestamp bigint,
    created_at       timestamptz NOT NULL,
    lane             bigint,
    reason           text
);
CREATE INDEX IF NOT EXISTS {name_index} ON {table_parked} (lane, id);

CREATE TABLE IF NOT EXISTS {table_manifests} (
    batch_number bigint PRIMARY KEY,
    token        bigint NOT NULL,
    ids          text NOT NULL
);

CREATE TABLE IF NOT EXISTS {table_control} (
    singleton      integer PRIMARY KEY CHECK (singleton = 1),
    schema_version bigint NOT NULL,
    relay_id       text NOT NULL DEFAULT gen_random_uuid(),
    owner_token    bigint,
    lease_until    bigint NOT NULL DEFAULT 0,
    settled_number bigint NOT NULL DEFAULT 0,
    settled_token  bigint NOT NULL DEFAULT 0,
    revision       bigint NOT NULL DEFAULT 0,
    halt           text
);
INSERT INTO {table_control} (singleton, schema_version) VALUES (1, 1) ON CONFLICT DO NOTHING;
