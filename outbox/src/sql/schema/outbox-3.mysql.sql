
-- Events that wait for their time. The relay moves each to the outbox when it falls due.
CREATE TABLE IF NOT EXISTS {table_delayed} (
    id               BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY,
    event_id         CHAR(36) COLLATE utf8mb4_general_ci NOT NULL DEFAULT (UUID()),
    topic            VARCHAR(255) NOT NULL,
    record_key       LONGBLOB,
    record_value     LONGBLOB,
    headers          LONGTEXT,
    record_partition INT,
    record_timestamp BIGINT,
    due_at_ms        BIGINT NOT NULL,
    created_at_ms    BIGINT NOT NULL DEFAULT (TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000),
    falls_due_ms     BIGINT GENERATED ALWAYS AS (GREATEST(due_at_ms, created_at_ms)) STORED,
    UNIQUE INDEX by_event (event_id),
    INDEX by_time (falls_due_ms, id),
    CONSTRAINT {name_due_in_ms} CHECK (due_at_ms BETWEEN 100000000000 AND 9999999999999)
) ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;
