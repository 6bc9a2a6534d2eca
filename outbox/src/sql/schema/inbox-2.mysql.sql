
-- The dead letters of records that are set aside, until they are published.
CREATE TABLE IF NOT EXISTS {table_letters} (
    group_id         VARBINARY(255) NOT NULL,
    topic            VARBINARY(255) NOT NULL,
    record_partition BIGINT NOT NULL,
    record_offset    BIGINT NOT NULL,
    letter_topic     VARBINARY(255) NOT NULL,
    record_key       LONGBLOB,
    record_value     LONGBLOB,
    headers          LONGBLOB,
    PRIMARY KEY (group_id, topic, record_partition, record_offset)
) ENGINE = InnoDB;

-- The inbox's offsets in Kafka carry this id, so that they are not taken for another database's.
UPDATE {table_control} SET database_id = CONV(LEFT(SHA2(CONCAT(UUID(), RAND()), 256), 15), 16, 10)
    WHERE singleton = 1 AND database_id IS NULL;
