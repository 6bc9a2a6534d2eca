//! The relay's health, and its metrics in Prometheus's text format.

use std::fmt::{Display, Write};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use semel::{Database, Outbox, OutboxStatus, RelayHandle, Status};
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

/// Half of what Prometheus allows a scrape by default.
const READING_TIMEOUT: Duration = Duration::from_secs(5);
/// A reading counts the outbox's rows, so a flood of scrapes must not become a flood of readings.
const READING_LASTS: Duration = Duration::from_secs(1);

struct Monitor<DB: Database> {
    outbox: Outbox<DB>,
    relay: RelayHandle,
    latest: Mutex<Reading>,
}

struct Reading {
    /// `None` if the database did not answer.
    status: Option<OutboxStatus>,
    expires: Instant,
}

pub async fn serve<DB: Database>(listener: TcpListener, outbox: Outbox<DB>, relay: RelayHandle) -> io::Result<()> {
    let monitor = Monitor { outbox, relay, latest: Mutex::new(Reading { status: None, expires: Instant::now() }) };
    let routes = Router::new().route("/health", get(health::<DB>)).route("/metrics", get(metrics::<DB>));
    axum::serve(listener, routes.with_state(Arc::new(monitor))).await
}

/// Gives no cause, since anybody who can reach the port may ask. The log has it.
async fn health<DB: Database>(State(monitor): State<Arc<Monitor<DB>>>) -> (StatusCode, &'static str) {
    match monitor.relay.status() {
        Status::Running => (StatusCode::OK, "running\n"),
        Status::Standby => (StatusCode::OK, "standby\n"),
        Status::Starting => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        Status::Stalled(_) => (StatusCode::SERVICE_UNAVAILABLE, "stalled\n"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
    }
}

async fn metrics<DB: Database>(State(monitor): State<Arc<Monitor<DB>>>) -> impl IntoResponse {
    let outbox = monitor.read_outbox().await;
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], render(&monitor.relay, outbox))
}

impl<DB: Database> Monitor<DB> {
    async fn read_outbox(&self) -> Option<OutboxStatus> {
        let mut latest = self.latest.lock().await;
        if Instant::now() >= latest.expires {
            let status = timeout(READING_TIMEOUT, self.outbox.status()).await.ok().and_then(|answer| {
                answer.inspect_err(|error| tracing::warn!(%error, "could not read the outbox for /metrics")).ok()
            });
            *latest = Reading { status, expires: Instant::now() + READING_LASTS };
        }
        latest.status.clone()
    }
}

fn render(relay: &RelayHandle, outbox: Option<OutboxStatus>) -> String {
    let mut text = String::new();
    let mut add = |name: &str, value: &dyn Display, help: &str| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let name = format!("semel_outbox_{name}");
        _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}");
    };
    let is_active = matches!(relay.status(), Status::Running);
    add("relay_active", &u8::from(is_active), "Whether this replica is the one that publishes.");
    add("published_rows_total", &relay.published(), "Rows that this replica has seen committed to Kafka.");
    add("database_up", &u8::from(outbox.is_some()), "Whether the outbox could be read.");
    // Zeros in their place would silence the very alerts that should fire.
    if let Some(outbox) = outbox {
        let age = outbox.oldest_age.unwrap_or_default().as_secs_f64();
        add("backlog_rows", &outbox.backlog, "Rows that wait to be published.");
        add("oldest_row_age_seconds", &age, "How long the first of them has waited.");
        add("parked_rows", &outbox.parked, "Rows that are set aside.");
    }
    text
}
