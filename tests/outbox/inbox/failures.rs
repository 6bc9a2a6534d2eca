//! Handlers that fail, openly or not, and connections that do.

use std::future::pending;
use std::io;
use std::sync::Arc;

use semel::codec::NoKey;
use semel::testing::TestRegistry;
use semel::{ErrorKind, Failure, Topic};
use sqlx::Connection;
use tokio::sync::Barrier;
use tokio::time::sleep;

use super::office::*;
use crate::support::*;

#[test]
fn an_attempt_that_fails_panics_or_overruns_leaves_nothing_behind() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let office = Office::open(db, kafka, 1).await;
        office.send(0..KEYS + 3).await;
        let member = office.start(office.inbox().handler_timeout(seconds(1)), |mut desk| {
            Box::pin(async move {
                desk.book().await?;
                match (desk.number, desk.message.attempt()) {
                    (0, 1) => Err("not yet".into()),
                    (1, 1) => panic!("this panic is a part of the story"),
                    (2, 1) => pending().await,
                    _ => Ok(()),
                }
            })
        });
        let member = member.await;
        office.has_passed(KEYS + 3).await;

        assert!(member.stop().await >= KEYS as usize + 6);
        office.assert_booked(0..KEYS + 3).await;
    }
    on_each_database!(story);
}

#[test]
fn a_handler_that_swallows_the_end_of_its_transaction_is_not_passed() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let fatal = match DB::ENGINE {
            Engine::Postgres => "SELECT 1 / 0",
            // It stands for a deadlock, which has a story of its own.
            Engine::MySql => "ROLLBACK",
            Engine::Sqlite => "INSERT OR ROLLBACK INTO {t}entries (number) VALUES (NULL)",
        };
        let office = Office::open(db, kafka, 1).await;
        office.send(0..1).await;
        let careless = office.start(office.inbox().drain_timeout(millis(0)), move |mut desk| {
            Box::pin(async move {
                desk.book().await?;
                _ = desk.execute(fatal).await;
                _ = desk.book().await;
                Ok(())
            })
        });
        let careless = careless.await;

        assert_mentions(&careless.stumbles().await, &["returned Ok, but its transaction had failed"]);
        until(|| careless.calls() >= 3).await;
        careless.stop().await;
        office.assert_booked([]).await;

        let careful = office.start(office.inbox(), book).await;
        office.has_passed(1).await;
        careful.stop().await;
        office.assert_booked([0]).await;
    }
    on_each_database!(story);
}

#[test]
fn a_swallowed_deadlock_is_tried_again() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let office = Office::open(db, kafka, 1).await;
        office.db.execute("CREATE TABLE {t}locks (id bigint PRIMARY KEY, uses bigint NOT NULL)").await;
        office.db.execute("INSERT INTO {t}locks VALUES (0, 0), (1, 0)").await;
        office.send(0..2).await;
        let both_hold_one = Arc::new(Barrier::new(2));
        let member = office.start(office.inbox(), move |mut desk| {
            let both_hold_one = both_hold_one.clone();
            Box::pin(async move {
                let lock = |id| format!("UPDATE {{t}}locks SET uses = uses + 1 WHERE id = {id}");
                desk.execute(&lock(desk.number)).await?;
                if desk.message.attempt() == 1 {
                    both_hold_one.wait().await;
                }
                _ = desk.execute(&lock(1 - desk.number)).await;
                _ = desk.book().await;
                Ok(())
            })
        });
        let member = member.await;
        office.has_passed(2).await;

        assert!(member.stop().await >= 3);
        office.assert_booked(0..2).await;
        assert_eq!(office.db.integers("SELECT uses FROM {t}locks").await, [2, 2]);
    }
    on_servers(|db, kafka| Box::pin(story(db, kafka)), |db, kafka| Box::pin(story(db, kafka)));
}

#[test]
fn a_savepoint_lets_a_handler_survive_an_error() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let office = Office::open(db, kafka, 1).await;
        office.send(0..3).await;
        let member = office.start(office.inbox(), |mut desk| {
            Box::pin(async move {
                desk.book().await?;
                let mut savepoint = desk.sql.begin().await?;
                DB::execute(&mut savepoint, "SELECT * FROM no_such_table".into()).await.unwrap_err();
                savepoint.rollback().await?;
                Ok(desk.sql.begin().await?.commit().await?)
            })
        });
        let member = member.await;
        office.has_passed(3).await;

        assert_eq!(member.stop().await, 3);
        office.assert_booked(0..3).await;
    }
    on_each_database!(story);
}

fn refuse_one<DB: TestDatabase>(mut desk: Desk<'_, DB>) -> Handling<'_> {
    Box::pin(async move {
        desk.book().await?;
        if desk.number == 1 { Err(Failure::permanent("no such account")) } else { Ok(()) }
    })
}

#[test]
fn a_permanent_failure_halts_unless_there_are_dead_letters() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let office = Office::open(db, kafka, 1).await;
        let dead_letters = office.kafka.topic("numbers-dlt", 1).await;
        office.send(0..2 * KEYS).await;

        let error = office.start(office.inbox(), refuse_one).await.failure().await;
        assert_eq!(error.kind(), ErrorKind::Halted);
        assert_mentions(&error, &["offset 1", "no such account"]);
        assert!(office.booked().await.iter().all(|number| number % KEYS != 1));

        let member = office.start(office.inbox().dead_letters_after(5), refuse_one).await;
        office.has_passed(2 * KEYS).await;
        member.stop().await;
        office.assert_booked((0..2 * KEYS).filter(|number| *number != 1)).await;
        assert_eq!(values(&office.kafka.read_committed(&dead_letters).await), ["1"]);
    }
    on_each_database!(story);
}

#[test]
fn a_schema_registry_that_hangs_makes_no_dead_letter() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let office = Office::open(db, kafka, 1).await;
        let dead_letters = office.kafka.topic("numbers-dlt", 1).await;
        office.send(0..1).await;
        let registry = TestRegistry::new();
        let declare = || Topic::<(), i64>::new("totals", NoKey, registry.client().avro(r#""long""#).unwrap());
        declare().register().await.unwrap();
        let totals = declare();
        registry.delay(seconds(3));

        let member = office.start(office.inbox().dead_letters_after(1).handler_timeout(seconds(2)), move |mut desk| {
            let totals = totals.clone();
            Box::pin(async move {
                desk.book().await?;
                drop(totals.record(&(), &desk.number).await?);
                Ok(())
            })
        });
        let member = member.await;
        office.has_passed(1).await;

        assert!(member.stop().await >= 2);
        office.assert_booked([0]).await;
        assert!(office.kafka.read_committed(&dead_letters).await.is_empty());
    }
    on_each_database!(story);
}

#[test]
fn a_lost_connection_makes_no_dead_letter() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let hang_up = match DB::ENGINE {
            Engine::Postgres => "SELECT pg_terminate_backend(pg_backend_pid())",
            _ => "KILL CONNECTION_ID()",
        };
        let office = Office::open(db, kafka, 1).await;
        office.kafka.topic("numbers-dlt", 1).await;
        office.send(0..1).await;
        let member = office.start(office.inbox().dead_letters_after(1), move |mut desk| {
            Box::pin(async move {
                desk.book().await?;
                if desk.message.attempt() <= 3 {
                    desk.execute(hang_up).await?;
                }
                Ok(())
            })
        });
        let member = member.await;
        office.has_passed(1).await;

        assert_eq!(member.stop().await, 4);
        office.assert_booked([0]).await;
    }
    on_servers(|db, kafka| Box::pin(story(db, kafka)), |db, kafka| Box::pin(story(db, kafka)));
}

#[test]
fn a_connection_that_ends_under_a_sound_handler_is_not_blamed_on_it() {
    on_postgres(|db, kafka| {
        Box::pin(async {
            let office = Office::open(db, kafka, 1).await;
            office.send(0..1).await;
            let member = office.start(office.inbox().idle_timeout(millis(500)).drain_timeout(millis(0)), |mut desk| {
                Box::pin(async move {
                    desk.book().await?;
                    sleep(seconds(1)).await;
                    Ok(())
                })
            });
            let member = member.await;

            let complaint = member.stumbles().await;
            assert_mentions(&complaint, &["database", "idle_timeout of 500ms"]);
            assert!(!complaint.contains("returned Ok"), "{complaint}");
            member.stop().await;
            office.assert_booked([]).await;
        })
    });
}

#[test]
fn tables_that_refuse_a_receipt_halt_the_inbox() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let office = Office::open(db, kafka, 1).await;
        let member = office.start(office.inbox().drain_timeout(millis(0)), book).await;
        office.send(0..1).await;
        office.has_passed(1).await;
        office.db.execute("ALTER TABLE {t}inbox RENAME COLUMN attempt TO renamed").await;
        office.send(1..2).await;

        let error = member.failure().await;
        assert_eq!(error.kind(), ErrorKind::Misconfigured);
        assert_mentions(&error, &["attempt"]);
        office.assert_booked([0]).await;
    }
    on_each_database!(story);
}

#[test]
fn a_failure_shows_each_of_its_causes_once() {
    let of_sqlx = sqlx::Error::Io(io::Error::other("reset"));
    assert_eq!(Failure::from(of_sqlx).to_string(), "error communicating with database: reset");
    let of_anyhow = anyhow::anyhow!("reset").context("cannot book");
    assert_eq!(Failure::from(of_anyhow).to_string(), "cannot book: reset");
}

#[test]
fn a_commit_that_the_database_refuses_counts_against_the_message() {
    on_postgres(|db, kafka| {
        Box::pin(async {
            let office = Office::open(db, kafka, 1).await;
            let dead_letters = office.kafka.topic("numbers-dlt", 1).await;
            office.db.execute("ALTER TABLE {t}entries ADD UNIQUE (number) DEFERRABLE INITIALLY DEFERRED").await;
            office.kafka.write_records([office.record(7), office.record(7)]).await;
            let member = office.start(office.inbox().dead_letters_after(2), book).await;
            office.has_passed(2).await;

            assert_eq!(member.stop().await, 3);
            assert_eq!(values(&office.kafka.read_committed(&dead_letters).await), ["7"]);
        })
    });
}
