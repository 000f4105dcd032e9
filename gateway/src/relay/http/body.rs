//! A request's body, of which the gateway may have read nothing, a part or all.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use keyweir_config::refusal::{Reason, Refusal};
use tokio::time::Instant;

use crate::{
    capture::Tapped,
    memory::MemoryReservation,
    relay::path::Context,
    session::Session,
    upstream::{CLIENT_WINDOW, buffered_at_most},
};

/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(10);
/// How long a refusal waits for the body that its capture keeps.
const CAPTURE_TIME: Duration = Duration::from_secs(1);
/// A body that is held gets `[limits] handshake` to arrive, and one second more for each this many bytes that come.
const MIN_BYTES_PER_SECOND: f64 = (128 << 10) as f64;

#[derive(Default)]
pub struct RequestBody {
    /// What has been read. A clone that outlives the request must come from [`Self::share_read`].
    pub read: Bytes,
    /// Counts `read`, until that is shared.
    read_memory: Option<MemoryReservation>,
    /// What has not. `None` once the body is held whole.
    pub unread: Option<Tapped<Incoming>>,
    /// Whether the client waits for `100 Continue`, and has not been told to go on.
    pub awaits_continue: bool,
    /// Counts what the client can send ahead while the request waits to leave.
    waiting_memory: Option<MemoryReservation>,
}

/// Reads the start of a body, or all of it, within a deadline and a memory reservation.
pub struct BodyReader<'a> {
    body: &'a mut RequestBody,
    /// What was read before this reader began, and has not been given out yet.
    earlier: Bytes,
    memory: MemoryReservation,
    deadline: Instant,
}

impl RequestBody {
    pub fn streaming(body: Incoming) -> Self {
        Self { unread: Some(body).filter(|body| !body.is_end_stream()).map(Tapped::uncaptured), ..Self::default() }
    }

    pub fn whole(bytes: Bytes) -> Self {
        Self { read: bytes, ..Self::default() }
    }

    /// The body, if all of it is held.
    pub fn held(&self) -> Option<&Bytes> {
        self.unread.is_none().then_some(&self.read)
    }

    /// The length of the whole body, where that is known.
    pub fn length(&self) -> Option<u64> {
        let unread = self.unread.as_ref().map_or(Some(0), |body| body.size_hint().exact())?;
        Some(unread + self.read.len() as u64)
    }

    /// Reads the rest of the body, and returns all of it. Trailers are dropped: nothing would have read them.
    pub async fn hold(&mut self, context: Context<'_>) -> Result<&Bytes, Refusal> {
        let stated = self.length().unwrap_or(0);
        context.body_memory().check_body_size(stated)?;
        if self.unread.is_none() {
            return Ok(&self.read);
        }
        self.waiting_memory = None;
        let mut reader = self.reader(context);
        let mut whole = Vec::new();
        while let Some(piece) = reader.next_piece().await? {
            if whole.is_empty() && reader.body.unread.is_none() {
                return Ok(reader.keep(piece));
            }
            // A stated length is trusted only as far as a megabyte beyond twice what has come.
            let expected = (stated as usize).min(2 * whole.len() + (1 << 20));
            whole.reserve(expected.saturating_sub(whole.len()).max(piece.len()));
            whole.extend_from_slice(&piece);
        }
        Ok(reader.keep(whole.into()))
    }

    /// Puts what `change` makes of a held body in its place. The old body stays counted until then.
    ///
    /// `change` gets the only handle on it, so it can turn that into a `Vec` with no copy.
    pub fn change(&mut self, context: Context<'_>, change: impl FnOnce(Bytes) -> Vec<u8>) -> Result<(), Refusal> {
        let changed = change(std::mem::take(&mut self.read));
        self.read_memory.get_or_insert_with(|| context.body_memory()).resize(changed.len())?;
        self.read = changed.into();
        Ok(())
    }

    /// A clone of what has been read, which stays counted for as long as it exists.
    pub fn share_read(&mut self) -> Bytes {
        if let Some(memory) = self.read_memory.take() {
            self.read = memory.hold(std::mem::take(&mut self.read));
        }
        self.read.clone()
    }

    /// Starts to read from the body's beginning. End with [`BodyReader::keep`].
    pub fn reader(&mut self, context: Context<'_>) -> BodyReader<'_> {
        // Reading makes the HTTP library send `100 Continue`.
        self.awaits_continue = false;
        // The reader counts it anew.
        self.read_memory = None;
        BodyReader {
            earlier: std::mem::take(&mut self.read),
            body: self,
            memory: context.body_memory(),
            deadline: Instant::now() + context.config.limits.handshake.0,
        }
    }

    /// Counts the unread part against the memory limits, until it is taken.
    pub fn count_unread(&mut self, context: Context<'_>) -> Result<(), Refusal> {
        if let Some(unread) = &self.unread {
            self.waiting_memory.insert(context.buffer_memory()).grow(buffered_at_most(unread, CLIENT_WINDOW))?;
        }
        Ok(())
    }

    /// Takes the unread part, to stream it.
    pub fn take_unread(&mut self) -> Option<Tapped<Incoming>> {
        self.waiting_memory = None;
        self.unread.take()
    }

    /// Reads as much of a refused body as its capture keeps. Many clients stop sending once they see a refusal.
    pub async fn read_for_capture(&mut self) {
        let Some(body) = self.unread.as_mut().filter(|body| body.is_capturing() && !self.awaits_continue) else {
            return;
        };
        let read = async { while body.is_capturing() && body.frame().await.is_some() {} };
        let _ = tokio::time::timeout(CAPTURE_TIME, read).await;
    }

    /// Reads the rest and throws it away.
    pub async fn discard(&mut self) {
        let Some(mut body) = self.unread.take() else { return };
        while let Some(Ok(_)) = body.frame().await {}
    }

    /// Does the same beside the reply. A client that is still sending would otherwise see a reset in its place.
    pub fn discard_in_background(&mut self, session: &Session) {
        if self.unread.is_some() && !self.awaits_continue {
            let mut body = Self { unread: self.unread.take(), ..Self::default() };
            session.spawn(async move { tokio::time::timeout(DISCARD_TIME, body.discard()).await });
        }
    }
}

impl<'a> BodyReader<'a> {
    /// The next piece, or `None` at the end of the body.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>, Refusal> {
        if !self.earlier.is_empty() {
            self.memory.grow(self.earlier.len())?;
            return Ok(Some(std::mem::take(&mut self.earlier)));
        }
        let Some(unread) = &mut self.body.unread else { return Ok(None) };
        let frame = tokio::time::timeout_at(self.deadline, unread.frame()).await.map_err(|_| too_slow())?;
        let frame = frame.transpose().map_err(|error| broken(&error))?;
        if frame.is_none() || unread.is_end_stream() {
            self.body.unread = None;
        }
        let Some(frame) = frame else { return Ok(None) };
        let piece = frame.into_data().unwrap_or_default();
        self.memory.grow(piece.len())?;
        self.deadline += Duration::from_secs_f64(piece.len() as f64 / MIN_BYTES_PER_SECOND);
        Ok(Some(piece))
    }

    /// Puts all the pieces that were read back into the body. They stay counted until the request has been sent.
    pub fn keep(self, pieces: Bytes) -> &'a Bytes {
        self.body.read = pieces;
        self.body.read_memory = Some(self.memory);
        &self.body.read
    }
}

fn too_slow() -> Refusal {
    let message = "a body that must be read did not come within `[limits] handshake` and a second for each 128 KiB";
    Reason::BodyTimeout.refuse(message).by_rule("limits.handshake")
}

/// The HTTP library tells a malformed body from a lost connection only by the kind of the cause.
fn broken(error: &hyper::Error) -> Refusal {
    let cause = std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<std::io::Error>());
    match cause.map(std::io::Error::kind) {
        Some(std::io::ErrorKind::InvalidData | std::io::ErrorKind::InvalidInput) => {
            Reason::UnreadableBody.refuse("the body's framing is malformed")
        }
        _ => Reason::ClientClosed.refuse("the client left before it had sent its body"),
    }
}
