-- An inbox that has handled the offsets 0, 1 and 3, and has seen the id "event-4".
CREATE TABLE {t}inbox (
    group_id {text} NOT NULL, topic {text} NOT NULL, record_partition bigint NOT NULL, record_offset bigint NOT NULL,
    attempt bigint NOT NULL,
    PRIMARY KEY (group_id, topic, record_partition, record_offset)
);
CREATE TABLE {t}inbox_floors (
    group_id {text} NOT NULL, topic {text} NOT NULL, record_partition bigint NOT NULL, floor_offset bigint, topic_id {text},
    PRIMARY KEY (group_id, topic, record_partition)
);
CREATE TABLE {t}inbox_ids (
    group_id {text} NOT NULL, id_hash {text} NOT NULL, seen_at bigint NOT NULL,
    PRIMARY KEY (group_id, id_hash)
);
CREATE INDEX {t}inbox_index ON {t}inbox_ids (group_id, seen_at);
CREATE TABLE {t}inbox_control (singleton integer PRIMARY KEY CHECK (singleton = 1), schema_version bigint NOT NULL);

INSERT INTO {t}inbox_control VALUES (1, 1);
INSERT INTO {t}inbox_floors VALUES ('{group}', '{topic}', 0, 2, NULL);
INSERT INTO {t}inbox VALUES ('{group}', '{topic}', 0, 3, 4611686018427387904);
INSERT INTO {t}inbox_ids VALUES ('{group}', '7867155e59d4840ba0ddc4e8a2105ef5c2da06643a2a0c51891cd41ae063eb97', 1790000000000);
