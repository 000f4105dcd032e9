//! A body that a test sends piece by piece.
//!
//! http-body-util's `Channel` is not used. It learns of its end through a second queue, so it can end without the last
//! piece when the sender is on another thread.

use std::io;

use bytes::Bytes;
use futures_util::stream::poll_fn;
use http::HeaderMap;
use http_body_util::{BodyExt, StreamBody, combinators::BoxBody};
use hyper::body::Frame;
use tokio::sync::mpsc::{
    self, OwnedPermit,
    error::{SendError, TrySendError},
};

/// How many pieces may wait to be read.
const BACKLOG: usize = 4;

type Piece = io::Result<Frame<Bytes>>;

/// Sends a body's pieces. Dropping it ends the body.
pub struct Feed {
    pieces: mpsc::Sender<Piece>,
    /// A place that is kept free, so that [`Self::abort`] never waits.
    for_error: OwnedPermit<Piece>,
}

/// Returns a body, and what feeds it.
pub fn streamed() -> (Feed, BoxBody<Bytes, io::Error>) {
    let (pieces, mut queue) = mpsc::channel(BACKLOG + 1);
    let for_error = pieces.clone().try_reserve_owned().unwrap();
    let body = StreamBody::new(poll_fn(move |cx| queue.poll_recv(cx)));
    (Feed { pieces, for_error }, body.boxed())
}

impl Feed {
    pub async fn send_data(&mut self, data: Bytes) -> Result<(), SendError<Piece>> {
        self.pieces.send(Ok(Frame::data(data))).await
    }

    pub async fn send_trailers(&mut self, trailers: HeaderMap) -> Result<(), SendError<Piece>> {
        self.pieces.send(Ok(Frame::trailers(trailers))).await
    }

    /// Sends without waiting, for code that is not asynchronous.
    pub fn try_send_data(&mut self, data: Bytes) -> Result<(), TrySendError<Piece>> {
        self.pieces.try_send(Ok(Frame::data(data)))
    }

    /// Ends the body with an error, after the pieces that were sent.
    pub fn abort(self, error: io::Error) {
        self.for_error.send(Err(error));
    }
}
