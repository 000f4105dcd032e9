//! Reads a large body from its socket in fewer system calls.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use super::{Stream, move_front};

const READ_AHEAD: usize = 64 << 10;
/// After a shorter read, nothing more is likely to be waiting.
const LONG_READ: usize = 4 << 10;

/// Goes below rustls, which would read one record of 16 KiB at a time. While data keeps coming, this reads several.
///
/// It never waits for more than has come, and a quiet stream has no buffer.
pub struct ReadAhead<S> {
    pub inner: S,
    ahead: Bytes,
    last_was_long: bool,
}

impl<S> ReadAhead<S> {
    pub fn new(inner: S) -> Self {
        Self { inner, ahead: Bytes::new(), last_was_long: false }
    }
}

impl<S: Stream> AsyncRead for ReadAhead<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() && !self.last_was_long {
            let before = buffer.filled().len();
            ready!(Pin::new(&mut self.inner).poll_read(cx, buffer))?;
            self.last_was_long = buffer.filled().len() - before >= LONG_READ;
            return Poll::Ready(Ok(()));
        }
        if self.ahead.is_empty() {
            self.last_was_long = false;
            let mut ahead = Vec::with_capacity(READ_AHEAD);
            let length = ready!(pin!(self.inner.read_buf(&mut ahead)).poll(cx))?;
            self.last_was_long = length >= LONG_READ;
            self.ahead = ahead.into();
        }
        move_front(&mut self.ahead, buffer);
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::stream::Watched;

    #[tokio::test]
    async fn a_long_body_arrives_whole_in_few_reads_and_a_short_message_at_once() {
        let (mut sender, inner) = tokio::io::duplex(1 << 20);
        let reads = Arc::new(AtomicUsize::new(0));
        let counter = reads.clone();
        let on_read = move |_: &[u8]| {
            counter.fetch_add(1, Relaxed);
            Ok(())
        };
        let mut stream = ReadAhead::new(Watched { inner, on_read });

        let body: Vec<u8> = (0..=250).cycle().take(LONG_READ + 4 * READ_AHEAD).collect();
        sender.write_all(&body).await.unwrap();
        let mut piece = [0; LONG_READ];
        for expected in body.chunks(LONG_READ) {
            stream.read_exact(&mut piece).await.unwrap();
            assert_eq!(piece, expected);
        }
        assert_eq!(reads.load(Relaxed), 5);

        sender.write_all(b"ping").await.unwrap();
        assert_eq!(stream.read(&mut piece).await.unwrap(), 4);
        drop(sender);
        assert_eq!(stream.read(&mut piece).await.unwrap(), 0);
    }
}
