ALTER TABLE {t}outbox_control ADD COLUMN moved_events BIGINT;
CREATE TABLE {t}outbox_delayed (id BIGINT PRIMARY KEY, event_id {uuid} NOT NULL, topic VARCHAR(255) NOT NULL, record_key {bytes}, record_value {bytes}, headers TEXT, record_partition INTEGER, record_timestamp BIGINT, due_at_ms BIGINT NOT NULL, created_at_ms BIGINT NOT NULL, falls_due_ms BIGINT NOT NULL);
CREATE UNIQUE INDEX {index} ON {t}outbox_delayed (event_id);
DELETE FROM {t}outbox;
DELETE FROM {t}outbox_manifests;
INSERT INTO {t}outbox (id, event_id, topic, record_key, record_value, created_at) {overriding} VALUES
    (20, '00000000-0000-4000-8000-000000000020', 'orders', 'z', 'before', '2026-01-01 00:00:00'),
    (-1000000000000000, '00000000-0000-4000-8000-000000000021', 'orders', 'z', 'moved', '2026-01-03 00:00:00'),
    (21, '00000000-0000-4000-8000-000000000022', 'orders', 'z', 'after', '2026-01-07 00:00:00');
INSERT INTO {t}outbox_delayed (id, event_id, topic, record_key, record_value, due_at_ms, created_at_ms, falls_due_ms) VALUES
    (2, '00000000-0000-4000-8000-000000000023', 'orders', 'z', 'due', 1767571200000, 1767225600000, 1767571200000),
    (3, '00000000-0000-4000-8000-000000000024', 'orders', 'z', 'waiting', 9000000000000, 1767225600000, 9000000000000);
UPDATE {t}outbox_control SET migrated_to = 3, moved_events = 1, settled_number = 0, settled_token = 0, lease_until = 0;
