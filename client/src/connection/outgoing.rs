//! Frames that wait for the socket.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use bytes::{Buf, Bytes};
use semel_protocol::wire::Encoded;
use tokio::io::{AsyncWrite, AsyncWriteExt};

const PIECES_PER_WRITE: usize = 64;

#[derive(Default)]
pub(super) struct Outgoing {
    pieces: VecDeque<Bytes>,
    unflushed: bool,
}

impl Outgoing {
    pub fn push(&mut self, frame: Encoded) {
        self.pieces.extend(frame.into_pieces());
        self.unflushed = true;
    }

    /// Whether anything is left to write or flush.
    pub fn is_due(&self) -> bool {
        self.unflushed
    }

    /// Makes some progress. It is cancel safe: what was written is accounted for before the next await.
    pub async fn write_to(&mut self, writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        if !self.pieces.is_empty() {
            let mut slices = [IoSlice::new(&[]); PIECES_PER_WRITE];
            let count = slices.iter_mut().zip(&self.pieces).map(|(slice, piece)| *slice = IoSlice::new(piece)).count();
            match writer.write_vectored(&slices[..count]).await? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => self.advance(written),
            }
        }
        if self.pieces.is_empty() {
            writer.flush().await?;
            self.unflushed = false;
        }
        Ok(())
    }

    fn advance(&mut self, mut written: usize) {
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= written) {
            written -= piece.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(written);
        }
    }
}
