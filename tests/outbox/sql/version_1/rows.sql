INSERT INTO {t}outbox (topic, record_key, record_value, headers) VALUES
    ('orders', 'ann', 'parked', NULL),
    ('orders', 'bob', 'published', NULL),
    ('orders', 'bob', 'in the second manifest', '[["raw",{"base64":"/w=="}]]'),
    ('orders', 'ann', 'behind the parked one', NULL),
    ('orders', 'bob', 'in no manifest', NULL);
INSERT INTO {t}outbox_parked (id, event_id, topic, record_key, record_value, created_at, lane, reason)
    SELECT id, event_id, topic, record_key, record_value, created_at, 6648037936201367065, 'a reason' FROM {t}outbox WHERE id = 1;
DELETE FROM {t}outbox WHERE id = 1;
INSERT INTO {t}outbox_manifests (batch_number, token, ids) VALUES (8, 88, '2..2'), (9, 99, '3..3');
UPDATE {t}outbox_control SET relay_id = 'fixture', owner_token = 5, lease_until = 1, settled_number = 7, settled_token = 77;
