//! Byte streams.

mod tls_socket;

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub use self::tls_socket::TlsSocket;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for S {}

/// A stream with bytes that were read from it put back in front.
pub struct Rewound<S> {
    front: Bytes,
    inner: S,
}

/// A stream that shows `on_read` what each read brought, and fails if that does.
pub struct Watched<S, F> {
    pub inner: S,
    pub on_read: F,
}

/// A TLS stream that may end without `close_notify`, as many servers' do. HTTP's own framing shows a cut.
pub struct Abrupt<S> {
    pub inner: S,
}

impl<S> Rewound<S> {
    pub fn new(front: Bytes, inner: S) -> Self {
        Self { front, inner }
    }

    pub fn get_ref(&self) -> &S {
        &self.inner
    }
}

impl<S: Stream> AsyncRead for Rewound<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.front.is_empty() {
            return Pin::new(&mut self.inner).poll_read(cx, buffer);
        }
        let mut front = std::mem::take(&mut self.front);
        if front.len() > buffer.remaining() {
            self.front = front.split_off(buffer.remaining());
        }
        buffer.put_slice(&front);
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream, F: FnMut(&[u8]) -> io::Result<()> + Unpin> AsyncRead for Watched<S, F> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        std::task::ready!(Pin::new(&mut self.inner).poll_read(cx, buffer))?;
        Poll::Ready((self.on_read)(&buffer.filled()[before..]))
    }
}

impl<S: Stream> AsyncRead for Abrupt<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_read(cx, buffer).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            other => other,
        })
    }
}

macro_rules! write_to_inner {
    ($kind:ident<S $(, $other:ident)?>) => {
        impl<S: Stream $(, $other: Unpin)?> AsyncWrite for $kind<S $(, $other)?> {
            fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.inner).poll_write(cx, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.inner).poll_write_vectored(cx, slices)
            }

            fn is_write_vectored(&self) -> bool {
                self.inner.is_write_vectored()
            }

            fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.inner).poll_flush(cx)
            }

            fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                Pin::new(&mut self.inner).poll_shutdown(cx)
            }
        }
    };
}

write_to_inner!(Abrupt<S>);
write_to_inner!(Rewound<S>);
write_to_inner!(Watched<S, F>);
