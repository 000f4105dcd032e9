//! A request's body on its way to the origin.

use std::{
    pin::Pin,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, StatusCode};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use keyweir_broker::Pending;
use keyweir_config::refusal::Refusal;
use tokio::sync::Notify;

use super::screen::{Screen, Screening};
use crate::{capture::Tapped, memory::MemoryReservation};

/// How long clients wait for `100 Continue` before they send anyway.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);
/// Half the smallest window that HTTP/2 servers commonly give a connection.
const BULKY: u64 = 32 << 10;
const SHARED_PIECE: usize = 64 << 10;
/// How much of one request's body a workload may send ahead of the gateway's reading.
pub const CLIENT_WINDOW: usize = 256 << 10;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What has been read of the body, then what has not.
pub struct Upload {
    first: Bytes,
    rest: Option<Tapped<Incoming>>,
    /// Counts what the workload has sent ahead, while the origin is the slower side.
    memory: Option<MemoryReservation>,
    progress: Arc<Progress>,
    gate: Option<Pending<()>>,
    window: Option<Window>,
    claim: Option<Weak<()>>,
    screening: Option<Box<Screening>>,
}

/// An HTTP/2 connection's room for uploads. One that the origin leaves unread can fill it, and would stall other
/// sessions' requests, so a bulky upload claims it until its last piece.
#[derive(Clone, Default)]
pub(super) struct Window(Arc<()>);

impl Window {
    pub fn is_claimed(&self) -> bool {
        Arc::weak_count(&self.0) > 0
    }
}

#[derive(Default)]
pub struct Progress {
    pub bytes: AtomicU64,
    pub finished: AtomicBool,
    /// The origin has said that it did nothing with the last try, or has answered it with an error.
    pub turned_away: AtomicBool,
    /// The workload's side failed, not the origin's.
    pub broken: AtomicBool,
    /// Why the gateway itself stopped the upload.
    pub refusal: OnceLock<Refusal>,
}

impl Upload {
    pub fn new(first: Bytes, progress: Arc<Progress>) -> Self {
        let upload =
            Self { first, rest: None, memory: None, progress, gate: None, window: None, claim: None, screening: None };
        upload.progress.bytes.store(0, Relaxed);
        upload.progress.turned_away.store(false, Relaxed);
        upload.progress.finished.store(upload.is_end_stream(), Relaxed);
        upload
    }

    /// Adds the part of the body that the workload is still sending.
    pub fn followed_by(mut self, rest: Tapped<Incoming>, mut memory: MemoryReservation) -> Result<Self, Refusal> {
        memory.grow(buffered_at_most(&rest, CLIENT_WINDOW))?;
        (self.rest, self.memory) = (Some(rest), Some(memory));
        self.progress.finished.store(self.is_end_stream(), Relaxed);
        Ok(self)
    }

    /// Lets nothing leave that `screen` has not passed.
    pub fn screen_with(&mut self, screen: Box<dyn Screen>) {
        self.screening = Some(Box::new(Screening { screen, trailers: None, has_ended: false }));
    }

    /// The next frame that may leave.
    fn poll_screened(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        loop {
            if let Some(refusal) = self.progress.refusal.get() {
                return Poll::Ready(Some(Err(refusal.clone().into())));
            }
            if let Some(screening) = self.screening.as_mut().filter(|screening| screening.has_ended) {
                return Poll::Ready(screening.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))));
            }
            let frame = ready!(self.poll_unscreened(cx)).transpose()?;
            let is_last = self.is_all_read();
            let Some(screening) = &mut self.screening else { return Poll::Ready(frame.map(Ok)) };
            match screening.pass(frame, is_last) {
                Ok(piece) if piece.is_empty() => {}
                Ok(piece) => return Poll::Ready(Some(Ok(Frame::data(piece)))),
                Err(refusal) => drop(self.progress.refusal.set(refusal)),
            }
        }
    }

    fn poll_unscreened(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if self.window.is_some() && self.first.len() > SHARED_PIECE {
            Poll::Ready(Some(Ok(Frame::data(self.first.split_to(SHARED_PIECE)))))
        } else if !self.first.is_empty() {
            Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.first)))))
        } else {
            self.poll_rest(cx)
        }
    }

    fn is_all_read(&self) -> bool {
        self.first.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn held_by_screen(&self) -> usize {
        self.screening.as_ref().map_or(0, |screening| screening.screen.held())
    }

    /// The next frame from the workload. While there is none, nothing is buffered, so nothing is counted.
    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let held = self.held_by_screen();
        let Some((rest, memory)) = self.rest.as_mut().zip(self.memory.as_mut()) else { return Poll::Ready(None) };
        let polled = Pin::new(&mut *rest).poll_frame(cx);
        self.progress.broken.store(matches!(polled, Poll::Ready(Some(Err(_)))), Relaxed);
        let buffered = if polled.is_pending() { 0 } else { buffered_at_most(rest, CLIENT_WINDOW) };
        if let Err(refusal) = memory.resize(buffered + held) {
            return Poll::Ready(Some(Err(self.progress.refusal.get_or_init(|| refusal).clone().into())));
        }
        polled.map_err(Into::into)
    }

    pub(super) fn share(&mut self, window: &Window) {
        self.window = Some(window.clone());
    }

    /// For a request that was never sent.
    pub fn into_rest(self) -> Option<Tapped<Incoming>> {
        self.rest
    }

    /// Leaves the body unread until the origin asks for it, so that the workload gets `100 Continue` only then.
    pub fn await_continue(request: &mut Request<Self>) {
        let asked = Arc::new(Notify::new());
        let waiting = asked.clone();
        hyper::ext::on_informational(request, move |reply| {
            if reply.status() == StatusCode::CONTINUE {
                asked.notify_one();
            }
        });
        let gate = async move { drop(tokio::time::timeout(CONTINUE_TIMEOUT, waiting.notified()).await) };
        request.body_mut().gate = Some(Box::pin(gate));
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(gate) = &mut self.gate {
            ready!(gate.as_mut().poll(cx));
            self.gate = None;
        }
        let this = &mut *self;
        let frame = ready!(if this.screening.is_some() { this.poll_screened(cx) } else { this.poll_unscreened(cx) });
        let progress = &this.progress;
        match &frame {
            Some(Ok(frame)) => {
                progress.bytes.fetch_add(frame.data_ref().map_or(0, Bytes::len) as u64, Relaxed);
                progress.finished.store(frame.is_trailers() || this.is_end_stream(), Relaxed);
            }
            Some(Err(_)) => {}
            None => progress.finished.store(true, Relaxed),
        }
        if this.claim.is_none() && progress.bytes.load(Relaxed) >= BULKY {
            this.claim = this.window.as_ref().map(|window| Arc::downgrade(&window.0));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let is_screened = |screening: &Screening| screening.has_ended && screening.trailers.is_none();
        self.is_all_read() && self.screening.as_deref().is_none_or(is_screened)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest + (self.first.len() + self.held_by_screen()) as u64)
        })
    }
}

/// The most that the HTTP library can hold of a body that nobody reads: the rest of it, or a whole `window`.
pub fn buffered_at_most(body: &impl Body, window: usize) -> usize {
    body.size_hint().exact().map_or(window, |rest| rest.min(window as u64) as usize)
}
