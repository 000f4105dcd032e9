//! A reply on its way to the workload: decoded, metered and scrubbed as it streams.

mod messages;
pub mod range;
mod read_ahead;
mod reader;
mod verbatim;

use std::{
    borrow::Cow,
    io,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, response::Parts};
use http_body_util::{BodyExt, Either};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use keyweir_config::{
    policy::Target,
    refusal::{Reason, Refusal},
};

pub use self::reader::ReplyReader;
use self::{messages::Messages, verbatim::Verbatim};
use super::Reply;
use crate::{
    audit::record::Outcome,
    inspect::decode::{Decoder, Step},
    memory::MemoryReservation,
    relay::path::Exchange,
    upstream::{Connection, Pool, buffered_at_most},
};

/// Marks an error as the origin's own, and not one of reading what it sent.
const ORIGIN_FAILED: io::ErrorKind = io::ErrorKind::ConnectionAborted;

/// The body of a reply, as the workload gets it.
pub struct Download {
    origin: Incoming,
    reader: ReplyReader,
    /// Counts what is held for this reply.
    memory: MemoryReservation,
    /// How much the origin may send ahead.
    window: usize,
    /// Set while a compressed body passes as it came.
    verbatim: Option<Box<Verbatim>>,
    /// Input that was read ahead, and is to be read again.
    replay: Option<io::Result<Bytes>>,
    /// `None` once the reply has been recorded.
    exchange: Option<Exchange>,
    connection: Option<(Arc<Pool>, Target, Connection)>,
    trailers: Option<HeaderMap>,
    origin_ended: bool,
    data_ended: bool,
}

impl Download {
    /// It is boxed from the start, since it is large and the reply needs it so.
    pub(super) fn new(
        origin: Incoming,
        reader: ReplyReader,
        exchange: Exchange,
        memory: MemoryReservation,
        connection: (Arc<Pool>, Target, Connection),
    ) -> Box<Self> {
        Box::new(Self {
            origin,
            reader,
            memory,
            window: connection.2.reply_window(),
            verbatim: None,
            replay: None,
            exchange: Some(exchange),
            connection: Some(connection),
            trailers: None,
            origin_ended: false,
            data_ended: false,
        })
    }

    /// Returns the reply for the workload, or refuses it if there is no memory for it.
    pub(super) async fn into_reply(mut self: Box<Self>, head: Parts) -> Result<Reply, Refusal> {
        if let Err(refusal) = self.begin(&head.headers).await {
            self.exchange.iter_mut().for_each(|exchange| exchange.fail(&refusal));
            return Err(refusal);
        }
        let head = self.reader.head(head);
        Ok(head.map(|()| Either::Right(self.boxed_unsync())))
    }

    /// Reads ahead where the head depends on the body.
    async fn begin(&mut self, headers: &HeaderMap) -> Result<(), Refusal> {
        if !self.reader.has_body {
            (self.origin_ended, self.data_ended) = (true, true);
            self.finish(Some(Outcome::Complete));
            return Ok(());
        }
        self.count_memory(true)?;
        if self.reader.decoder.is_some() {
            Box::pin(self.choose_form(headers)).await?;
            self.count_memory(true)?;
        } else if self.reader.changes_length && self.reader.messages.is_none() {
            self.keep_length_if_clean().await;
            self.count_memory(true)?;
        }
        Ok(())
    }

    /// Counts what is held for this reply.
    ///
    /// While the workload is the slower side, the origin may fill the whole window. While the gateway waits for the
    /// origin, the window is empty, so an idle stream costs nothing here.
    fn count_memory(&mut self, waits_for_workload: bool) -> Result<(), Refusal> {
        let parts = [
            (waits_for_workload && !self.origin_ended).then(|| buffered_at_most(&self.origin, self.window)),
            self.replay.as_ref().and_then(|replay| replay.as_ref().ok()).map(Bytes::len),
            self.reader.decoder.as_ref().map(Decoder::memory),
            self.reader.messages.as_deref().map(Messages::memory),
            self.verbatim.as_deref().map(Verbatim::memory),
        ];
        self.memory.resize(parts.into_iter().flatten().sum())
    }

    /// Ends the reply early, for a reason of the gateway's own.
    fn cut(&mut self, refusal: Refusal) -> io::Error {
        self.exchange.iter_mut().for_each(|exchange| exchange.cut(&refusal));
        self.finish(None);
        io::Error::other(refusal)
    }

    /// The next piece as the origin sent it, or `None` at the end.
    fn poll_origin(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        if let Some(replay) = self.replay.take() {
            return Poll::Ready(replay.map(Some));
        }
        while !self.origin_ended {
            match ready!(Pin::new(&mut self.origin).poll_frame(cx))
                .transpose()
                .map_err(origin_error)?
                .map(Frame::into_data)
            {
                Some(Ok(piece)) => return Poll::Ready(Ok(Some(piece))),
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                None => self.origin_ended = true,
            }
        }
        Poll::Ready(Ok(None))
    }

    fn poll_decoded(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            let Some(decoder) = &mut self.reader.decoder else { return self.poll_origin(cx) };
            let step = decoder.step()?;
            let piece = match step {
                Step::Data(piece) => return Poll::Ready(Ok(Some(piece))),
                Step::NeedsInput | Step::End => ready!(self.poll_origin(cx))?,
            };
            match (step, piece, &mut self.reader.decoder) {
                (Step::End, None, _) => return Poll::Ready(Ok(None)),
                (_, piece, decoder) => decoder.iter_mut().for_each(|decoder| decoder.give(piece.clone())),
            }
        }
    }

    /// As [`Self::poll_decoded`], with any compressed message that holds a secret decoded too.
    fn poll_messages(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            let Some(messages) = &mut self.reader.messages else { return self.poll_decoded(cx) };
            ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
            if let Some(piece) = messages.next_piece()? {
                return Poll::Ready(Ok(Some(piece)));
            }
            match ready!(self.poll_decoded(cx))? {
                Some(piece) => self.reader.messages.iter_mut().for_each(|messages| messages.give(piece.clone())),
                None => return Poll::Ready(self.reader.messages.take().map_or(Ok(None), |rest| rest.finish())),
            }
        }
    }

    /// The next scrubbed piece, which may be empty.
    fn poll_scrubbed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let piece = ready!(self.poll_messages(cx))?;
        let ends_message = self.reader.messages.as_deref().map(Messages::is_between_messages);
        // With a stated length, hyper asks for nothing after the last byte.
        let is_last = self.reader.decoder.is_none() && self.origin.size_hint().exact() == Some(0);
        self.data_ended = piece.is_none() || (is_last && ends_message != Some(false));
        let piece = piece.unwrap_or_default();
        self.reader.meter.iter_mut().for_each(|meter| meter.feed(&piece));
        Poll::Ready(Ok(match &mut self.reader.stream {
            // The client may answer a message before the next one comes, so none of it can be held back.
            Some(stream) => stream.push(piece, self.data_ended || ends_message == Some(true)),
            None => piece,
        }))
    }

    /// The next piece of a compressed body that has been found clean.
    fn poll_verbatim(&mut self, cx: &mut Context<'_>, verbatim: &mut Verbatim) -> Poll<io::Result<Bytes>> {
        loop {
            ready!(verbatim.poll_check(cx, &mut self.reader.meter))?;
            let piece = verbatim.release()?;
            self.data_ended = verbatim.is_done();
            if self.data_ended && !self.origin_ended {
                // The range has been sent, and the rest of the object is left unread.
                (self.origin_ended, self.connection) = (true, None);
            }
            if self.data_ended || !piece.is_empty() {
                return Poll::Ready(Ok(piece));
            }
            verbatim.give(ready!(self.poll_origin(cx))?);
        }
    }

    fn poll_clean(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        while !self.data_ended {
            let polled = match self.verbatim.take() {
                Some(mut verbatim) => {
                    let polled = self.poll_verbatim(cx, &mut verbatim);
                    self.verbatim = Some(verbatim);
                    polled
                }
                None => self.poll_scrubbed(cx),
            };
            let piece = ready!(polled)?;
            self.exchange.iter_mut().for_each(|exchange| exchange.bytes_down += piece.len() as u64);
            if self.data_ended {
                self.finish(Some(Outcome::Complete));
            }
            if !piece.is_empty() {
                return Poll::Ready(Ok(Some(piece)));
            }
        }
        self.poll_origin(cx).map_ok(|_| None)
    }

    /// Ends the exchange. `outcome` is `None` where it is already set, or the reply was cut short from outside.
    ///
    /// This comes before the workload sees the end, so that its next request finds the budget charged.
    fn finish(&mut self, outcome: Option<Outcome>) {
        let Some(mut exchange) = self.exchange.take() else { return };
        exchange.outcome = exchange.outcome.or(outcome);
        if let Some(meter) = self.reader.meter.take() {
            exchange.reading = meter.finish();
            let scrubber = self.reader.scrubber.as_ref();
            let holds_secret = |name: &mut String| {
                scrubber.is_some_and(|scrubber| matches!(scrubber.scrub(name.as_bytes(), false), Cow::Owned(_)))
            };
            exchange.reading.model.take_if(holds_secret);
        }
        let is_reusable = exchange.outcome == Some(Outcome::Complete) && exchange.progress.finished.load(Relaxed);
        if let Some((pool, target, connection)) = self.connection.take().filter(|_| is_reusable) {
            pool.give_back(&target, connection);
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let polled = self.poll_clean(cx);
        if let Err(refusal) = self.count_memory(polled.is_ready()) {
            return Poll::Ready(Some(Err(self.cut(refusal))));
        }
        Poll::Ready(match ready!(polled) {
            // A piece stays counted while it lies in the HTTP library's buffer.
            Ok(Some(piece)) => Some(self.memory.count(piece).map(Frame::data).map_err(|refusal| self.cut(refusal))),
            Ok(None) => self.trailers.take().map(|mut trailers| {
                self.reader.scrub_headers(&mut trailers);
                Ok(Frame::trailers(trailers))
            }),
            Err(error) if error.kind() == ORIGIN_FAILED => {
                self.finish(Some(Outcome::UpstreamFailed));
                Some(Err(error))
            }
            Err(error) => {
                Some(Err(self.cut(Reason::UnreadableReply.refuse(format!("the reply was cut off: {error}")))))
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.data_ended && self.trailers.is_none() && (self.origin_ended || self.origin.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::new()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let is_unbuffered = self.reader.decoder.is_none() && self.verbatim.is_none();
        let is_complete = is_unbuffered && self.origin.size_hint().exact() == Some(0);
        self.finish(is_complete.then_some(Outcome::Complete));
    }
}

/// hyper passes an HTTP/2 origin's error code on to the workload, unless the cause is left out. `PROTOCOL_ERROR`
/// would say that the workload's request was malformed.
fn origin_error(error: hyper::Error) -> io::Error {
    let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref::<h2::Error>());
    if cause.and_then(h2::Error::reason) == Some(h2::Reason::PROTOCOL_ERROR) {
        return ORIGIN_FAILED.into();
    }
    io::Error::new(ORIGIN_FAILED, error)
}
