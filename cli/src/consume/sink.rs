//! Standard output for a stream of records, whose reader may be slow or leave.

use std::fs::File;
use std::future::pending;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::time::Duration;

use rustix::io::ioctl_fionread;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::output::{self, ReaderGone};

/// Nothing announces that a pipe has become empty, so it is looked at, ever less often.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub struct Sink {
    is_terminal: bool,
    is_pipe: bool,
    /// A file cannot be watched, and has no reader to lose.
    watched: Option<pipe::Sender>,
}

impl Sink {
    pub fn new() -> Self {
        let stdout = || io::stdout().as_fd().try_clone_to_owned();
        let is_pipe = stdout().and_then(|it| File::from(it).metadata()).is_ok_and(|it| it.file_type().is_fifo());
        // The checked form would make the pipe non-blocking, for every process that shares it.
        let watched = stdout().and_then(pipe::Sender::from_owned_fd_unchecked).ok();
        Self { is_terminal: io::stdout().is_terminal(), is_pipe, watched }
    }

    pub fn is_terminal(&self) -> bool {
        self.is_terminal
    }

    /// On another thread, so that fetches and heartbeats go on while the pipe is full.
    pub async fn write(&self, lines: Vec<u8>) -> anyhow::Result<()> {
        spawn_blocking(move || output::bytes(&lines)).await?
    }

    /// Waits until the reader has taken all that was written. What a pipe still holds when it is closed is lost.
    pub async fn drain(&self) -> anyhow::Result<()> {
        let has_unread = || io::Result::Ok(self.is_pipe && ioctl_fionread(io::stdout())? > 0);
        let mut pause = FIRST_PAUSE;
        while has_unread()? {
            if timeout(pause, self.reader_gone()).await.is_ok() && has_unread()? {
                return Err(ReaderGone.into());
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
        Ok(())
    }

    /// Completes when the pipe is closed. On a quiet topic, no failed write would tell.
    pub async fn reader_gone(&self) -> ReaderGone {
        match &self.watched {
            Some(stdout) if stdout.ready(Interest::ERROR).await.is_ok() => ReaderGone,
            _ => pending().await,
        }
    }
}
