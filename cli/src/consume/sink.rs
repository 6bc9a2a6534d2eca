//! Standard output for a stream of records, whose reader may be slow or leave.

use std::future::pending;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::task::spawn_blocking;

use crate::output::{self, ReaderGone};

pub struct Sink {
    is_terminal: bool,
    /// A file cannot be watched, and has no reader to lose.
    watched: Option<pipe::Sender>,
}

impl Sink {
    pub fn new() -> Self {
        // The checked form would make the pipe non-blocking, for every process that shares it.
        let watched = io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked).ok();
        Self { is_terminal: io::stdout().is_terminal(), watched }
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// On another thread, so that fetches and heartbeats go on while the pipe is full.
    pub async fn write(&self, lines: Vec<u8>) -> anyhow::Result<()> {
        spawn_blocking(move || output::bytes(&lines)).await?
    }

    /// Completes when the pipe is closed. On a quiet topic, no failed write would tell.
    pub async fn reader_gone(&self) -> ReaderGone {
        match &self.watched {
            Some(stdout) if stdout.ready(Interest::ERROR).await.is_ok() => ReaderGone,
            _ => pending().await,
        }
    }
}
