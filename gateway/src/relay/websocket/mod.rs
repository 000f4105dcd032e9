//! WebSockets: relayed as bytes where nothing needs reading, and otherwise message by message.

mod buffer;
mod capture;
mod leaks;
mod message;
mod pongs;
mod turns;
mod unclaimed;
mod violation;

use std::{
    io,
    net::IpAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{Sink, SinkExt, Stream, StreamExt};
use keyweir_broker::scrub::Scrubber;
use keyweir_config::{
    dialect::SocketRules,
    path::Path,
    policy::{ApprovedPermit, Target},
    refusal::{Reason, Refusal},
};
use parking_lot::Mutex;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Error, Message,
        protocol::{CloseFrame, Role, WebSocketConfig, frame::coding::CloseCode},
    },
};

use self::{buffer::Buffer, message::MessageCall, pongs::Pongs, turns::Turns};
use super::{
    copy::copy_both_ways,
    path::{self, Context, Exchange, Report, RequestLine},
};
use crate::{
    audit::record::Outcome,
    capture::{MessageLog, Side},
    inspect::{filter::Event, usage::Meter},
    session::{ActiveConfig, Session},
    stream::{self, Watched},
    upstream::Reach,
};

const READ_BUFFER_SIZE: usize = 8 << 10;
/// How long a side that does not read may delay the end of a broken socket.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The request that opened a socket.
pub struct Opening {
    /// Its id in the audit log.
    pub id: String,
    pub line: RequestLine,
    pub permit: ApprovedPermit,
    /// Keys in its path, which no record may hold.
    pub masked: Vec<String>,
    /// The origin's addresses, as they were checked.
    pub addresses: Vec<IpAddr>,
    /// Whether it is relayed message by message, and not as bytes.
    pub reads_messages: bool,
    /// Adds to its capture, if it has one.
    pub messages: Option<Arc<MessageLog>>,
}

/// One open WebSocket.
pub struct Socket {
    session: Arc<Session>,
    opening: Opening,
    scrubber: Option<Arc<Scrubber>>,
    turns: Mutex<Turns>,
}

impl Socket {
    /// `exchange` is that of the opening request. It ends with the socket.
    pub fn new(opening: Opening, scrubber: Option<Arc<Scrubber>>, exchange: Exchange) -> Self {
        Self { session: exchange.session.clone(), opening, scrubber, turns: Mutex::new(Turns::new(exchange)) }
    }

    /// Relays until either side closes, or a reload takes away the right to the socket.
    pub async fn run(self, client: impl stream::Stream, origin: impl stream::Stream) {
        let outcome = tokio::select! {
            outcome = self.relay(client, origin) => outcome,
            () = self.session.gateway.until_withdrawn(|active| self.may_stay_open(active)) => Outcome::RulesChanged,
        };
        self.turns.lock().end(outcome);
    }

    /// Whether the rules would still open this socket, to the same place, and have it read in the same way.
    fn may_stay_open(&self, active: &Arc<ActiveConfig>) -> bool {
        let context = Context::of_session(&self.session, active);
        let call = MessageCall::new(self, Message::Close(None));
        let Ok(now) = path::decide_again(context, &self.opening.line, &call) else { return false };
        let then = &self.opening.permit;
        let (provider, old_rules) = (now.provider(), &then.provider().rules);
        let is_read_alike =
            now.reads_replies() == then.reads_replies() && now.dialect().is_some() == then.dialect().is_some();
        let is_searched = self.opening.reads_messages || active.leaks.is_none();
        let is_same_login = provider.rules.secret == old_rules.secret && provider.rules.oauth == old_rules.oauth;
        // Messages to a model pass the request path, so each can wait for its own approval.
        let is_approved =
            now.dialect().is_some() || now.approval_scope().is_none_or(|scope| Some(scope) == then.approval_scope());
        let port = provider.rules.base_url.as_ref().map_or(then.target().port, |url| url.port);
        let reach = Reach::Workload(provider, &self.session.lookups);
        let is_same_place = provider.rules.base_url == old_rules.base_url
            && self.opening.addresses.iter().all(|address| active.upstream.dialler.permits(*address, port, reach));
        is_read_alike && is_searched && is_same_login && is_approved && is_same_place
    }

    async fn relay(&self, client: impl stream::Stream, origin: impl stream::Stream) -> Outcome {
        let limits = self.session.gateway.active().config.limits;
        if !self.opening.reads_messages {
            let memory = || self.session.memory.for_buffers(&limits);
            let (up, down) = (|length| self.count_up(length), |length| self.count_down(length));
            let (client, origin) =
                (self.capture_frames(client, Side::Workload), self.capture_frames(origin, Side::Origin));
            return copy_both_ways(client, origin, up, down, memory).await;
        }
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER_SIZE)
            .max_message_size(Some(limits.body.0))
            .max_frame_size(Some(limits.body.0));
        let new_buffer =
            || Buffer::new(self.session.memory.for_body(&limits), self.session.memory.for_buffers(&limits));
        let (client_buffer, origin_buffer) = (new_buffer(), new_buffer());
        let client =
            WebSocketStream::from_raw_socket(counted(client, &client_buffer), Role::Server, Some(config)).await;
        let origin =
            WebSocketStream::from_raw_socket(counted(origin, &origin_buffer), Role::Client, Some(config)).await;
        let ((to_client, from_client), (to_origin, from_origin)) = (client.split(), origin.split());
        let from_client = from_client.inspect(|message| client_buffer.take(message.as_ref().ok()));
        let from_origin = from_origin.inspect(|message| origin_buffer.take(message.as_ref().ok()));
        let (to_client, to_origin) = (tokio::sync::Mutex::new(to_client), tokio::sync::Mutex::new(to_origin));
        let (error, outcome) = tokio::select! {
            ended = self.upward(from_client, &to_origin, &to_client) => match ended {
                Ok(outcome) => return outcome,
                Err(error) => (error, Outcome::ClientClosed),
            },
            ended = self.downward(from_origin, &to_origin, &to_client) => match ended {
                Ok(outcome) => return outcome,
                Err(error) => (error, Outcome::UpstreamFailed),
            },
        };
        if let Some(frame) = violation::close_frame(&error) {
            // Both sides learn why the socket ends, as they would with no gateway between them.
            let (mut to_client, mut to_origin) = (to_client.into_inner(), to_origin.into_inner());
            let both = async { tokio::join!(to_client.send(frame.clone()), to_origin.send(frame)) };
            let _ = tokio::time::timeout(CLOSE_TIMEOUT, both).await;
            return outcome;
        }
        self.close_for_limit(&error, &to_client).await.unwrap_or(outcome)
    }

    /// Fails if the client's next message cannot be read.
    async fn upward(
        &self,
        mut from_client: impl Stream<Item = Result<Message, Error>> + Unpin,
        to_origin: &tokio::sync::Mutex<impl Sink<Message, Error = Error> + Unpin>,
        to_client: &tokio::sync::Mutex<impl Sink<Message, Error = Error> + Unpin>,
    ) -> Result<Outcome, Error> {
        let mut pongs = Pongs::default();
        while let Some(message) = from_client.next().await {
            let message = message?;
            pongs.keep_up_with(&message, to_client).await;
            self.count_up(message.len());
            if !self.is_for_model(&message)
                && let Err(refusal) = self.check_for_leaks(&message).await
            {
                self.capture(Side::Workload, None, &message);
                let _ = to_client.lock().await.send(leaks::closing_frame(&refusal)).await;
                return Ok(Outcome::Refused);
            }
            let sent = match self.admit(message).await {
                // Each side's pings are answered here, so their answers go no further.
                Ok(Message::Pong(_)) => Ok(()),
                Ok(message) => to_origin.lock().await.send(message).await,
                Err(error_event) => to_client.lock().await.send(error_event).await,
            };
            match sent {
                Ok(()) | Err(Error::ConnectionClosed | Error::AlreadyClosed | Error::Protocol(_)) => {}
                Err(_) => return Ok(Outcome::UpstreamFailed),
            }
        }
        Ok(Outcome::Complete)
    }

    /// Fails if the origin's next message cannot be read.
    async fn downward(
        &self,
        mut from_origin: impl Stream<Item = Result<Message, Error>> + Unpin,
        to_origin: &tokio::sync::Mutex<impl Sink<Message> + Unpin>,
        to_client: &tokio::sync::Mutex<impl Sink<Message> + Unpin>,
    ) -> Result<Outcome, Error> {
        let mut pongs = Pongs::default();
        while let Some(message) = from_origin.next().await {
            let message = message?;
            pongs.keep_up_with(&message, to_origin).await;
            self.count_down(message.len());
            let is_close = message.is_close();
            let Some(message) = self.scrub(message) else { continue };
            self.capture(Side::Origin, None, &message);
            self.meter(&message);
            if to_client.lock().await.send(message).await.is_err() && !is_close {
                return Ok(Outcome::ClientClosed);
            }
        }
        Ok(Outcome::Complete)
    }

    /// Closes the socket if a message passed a limit, since it has not been read whole. `None` for any other error.
    async fn close_for_limit(
        &self,
        error: &Error,
        to_client: &tokio::sync::Mutex<impl Sink<Message> + Unpin>,
    ) -> Option<Outcome> {
        let refusal = match error {
            Error::Capacity(_) => Reason::TooLarge.refuse("a message is larger than `[limits] body`"),
            Error::Io(error) => error.get_ref()?.downcast_ref::<Refusal>()?.clone(),
            _ => return None,
        };
        let reason = self.message_report().deny(&self.session, refusal).await.reason.as_str().into();
        let _ = to_client.lock().await.send(Message::Close(Some(CloseFrame { code: CloseCode::Size, reason }))).await;
        Some(Outcome::Refused)
    }

    /// Takes a message to a model through the request path. It returns the message to send on, or the error to send
    /// back.
    async fn admit(&self, message: Message) -> Result<Message, Message> {
        if !self.is_for_model(&message) {
            self.capture(Side::Workload, None, &message);
            return Ok(message);
        }
        let (active, mut report) = (self.session.gateway.active(), self.message_report());
        // Its capture must be masked with the values that it is searched for.
        active.refresh_leaks().await;
        let log = self.capture_call(&active, &mut report, &message);
        let mut call = MessageCall::new(self, message);
        match path::admit(&self.session, &active, &mut call, &mut report).await {
            Ok(cleared) => Ok(call.send(cleared, log)),
            Err(refusal) => {
                let event = call.error_event(&refusal, &report.id);
                self.capture(Side::Gateway, None, &event);
                capture::add(log.as_ref(), Side::Gateway, None, &event);
                Err(event)
            }
        }
    }

    fn is_for_model(&self, message: &Message) -> bool {
        (message.is_text() || message.is_binary()) && self.opening.permit.dialect().is_some()
    }

    fn meter(&self, message: &Message) {
        let (Some(dialect), Message::Text(text)) = (self.opening.permit.dialect(), message) else { return };
        let Some(rules) = self.rules() else { return };
        let event = Event::read(text, rules);
        let mut meter = Meter::new(dialect.clone(), b"");
        meter.feed(text.as_bytes());
        self.turns.lock().hear(&event, text, meter.finish(), rules);
    }

    /// `None` for a message that goes no further.
    fn scrub(&self, message: Message) -> Option<Message> {
        let clean = |bytes: Bytes, keep_length| match &self.scrubber {
            Some(scrubber) => scrubber.stream(keep_length).push(bytes, true),
            None => bytes,
        };
        Some(match message {
            Message::Text(text) => Message::Text(clean(text.into(), false).try_into().ok()?),
            Message::Binary(bytes) => Message::Binary(clean(bytes, true)),
            Message::Ping(bytes) => Message::Ping(clean(bytes, true)),
            Message::Close(frame) => Message::Close(frame.map(|CloseFrame { code, reason }| CloseFrame {
                code,
                reason: clean(reason.into(), true).try_into().unwrap_or_default(),
            })),
            Message::Pong(_) | Message::Frame(_) => return None,
        })
    }

    fn count_up(&self, length: usize) {
        self.turns.lock().unclaimed.socket.progress.bytes.fetch_add(length as u64, Relaxed);
    }

    fn count_down(&self, length: usize) {
        self.turns.lock().unclaimed.socket.bytes_down += length as u64;
    }

    fn target(&self) -> &Target {
        self.opening.permit.target()
    }

    /// How the dialect reads this socket's messages.
    fn rules(&self) -> Option<&SocketRules> {
        let path = Path::parse(self.opening.line.uri.path()).ok()?;
        Some(self.opening.permit.dialect()?.socket(&path)?.1)
    }

    fn message_report(&self) -> Report {
        let mut report = Report::new(&self.session, &self.opening.line);
        report.target = Some(self.target().clone());
        report.provider = Some(self.opening.permit.provider().clone());
        report.masked.clone_from(&self.opening.masked);
        report.socket = Some(self.opening.id.clone());
        report
    }
}

/// A stream whose reads fill `buffer`, and fail once that is past a limit.
fn counted<S>(stream: S, buffer: &Buffer) -> Watched<S, impl FnMut(&[u8]) -> io::Result<()> + use<S>> {
    let buffer = buffer.clone();
    Watched { inner: stream, on_read: move |bytes: &[u8]| buffer.fill(bytes.len()).map_err(io::Error::other) }
}
