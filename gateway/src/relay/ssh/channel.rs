//! The two channels of one command or forward, and the copying between them.

use std::{borrow::Cow, collections::VecDeque, sync::atomic::Ordering::Relaxed};

use bytes::Bytes;
use futures_util::FutureExt;
use keyweir_config::refusal::{Reason, Refusal};
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, Sig, client, server};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{CLOSE_TIMEOUT, connection::Started, leaks::InputSearch};
use crate::{
    inspect::ssh::Request, memory::MemoryReservation, relay::path::Exchange, session::Session, upstream::Progress,
};

/// The channels that one connection may have open.
pub(super) const MAX_CHANNELS: usize = 64;
/// The data that each side may send ahead. The origin is further away, so it needs more to keep its link busy.
pub(super) const WORKLOAD_WINDOW: u32 = 512 << 10;
pub(super) const ORIGIN_WINDOW: u32 = 2 << 20;
/// The text of all the workload's requests on one channel.
pub(super) const MAX_REQUEST_BYTES: usize = 256 << 10;
/// The messages that may wait for one channel. Past that, its whole connection waits.
pub(super) const QUEUE_SLOTS: usize = 1024;
/// The number of standard error among a channel's extended data.
pub(super) const STDERR: u32 = 1;

/// What one side has sent on a channel.
pub(super) struct Inbox {
    unread: ChannelReadHalf,
    /// Messages that were read too early. They come first.
    returned: VecDeque<ChannelMsg>,
}

pub(super) struct WorkloadChannel {
    pub inbox: Inbox,
    pub outbox: ChannelWriteHalf<server::Msg>,
    /// Cancelled when the workload closes the channel, even if its inbox is not being read.
    pub closed: CancellationToken,
    _closes_on_drop: DropGuard,
    _memory: MemoryReservation,
}

pub(super) struct OriginChannel {
    pub inbox: Inbox,
    pub outbox: ChannelWriteHalf<client::Msg>,
}

/// How a command has ended on the origin.
pub(super) enum Exit {
    Status(u32),
    Signal { signal: Sig, core_dumped: bool },
}

/// Reserves what a pair of channels can make the gateway hold.
pub(super) fn reserve(session: &Session) -> Result<MemoryReservation, Refusal> {
    let mut memory = session.memory.for_buffers(&session.gateway.active().config.limits);
    memory.grow((WORKLOAD_WINDOW + ORIGIN_WINDOW) as usize + 2 * MAX_REQUEST_BYTES)?;
    Ok(memory)
}

impl Inbox {
    fn new(unread: ChannelReadHalf) -> Self {
        Self { unread, returned: VecDeque::new() }
    }

    /// `None` once the channel or its connection is closed.
    pub async fn next(&mut self) -> Option<ChannelMsg> {
        match self.returned.pop_front() {
            Some(message) => Some(message),
            None => self.unread.wait().await.filter(|message| !matches!(message, ChannelMsg::Close)),
        }
    }

    /// Has a message read again, before any that is unread.
    pub fn put_back(&mut self, message: ChannelMsg) {
        self.returned.push_back(message);
    }

    /// The next data, past any other message. `None` at the end of the input.
    pub async fn next_data(&mut self) -> Option<Bytes> {
        loop {
            match self.next().await? {
                ChannelMsg::Data { data } => return Some(data),
                ChannelMsg::Eof => return None,
                _ => {}
            }
        }
    }
}

/// Frees what is unread, which russh would keep until the connection ends.
impl Drop for Inbox {
    fn drop(&mut self) {
        while let Some(Some(_)) = self.unread.wait().now_or_never() {}
    }
}

impl WorkloadChannel {
    pub fn new(channel: Channel<server::Msg>, closed: CancellationToken, memory: MemoryReservation) -> Self {
        let (inbox, outbox) = channel.split();
        Self { inbox: Inbox::new(inbox), outbox, _closes_on_drop: closed.clone().drop_guard(), closed, _memory: memory }
    }
}

impl From<Channel<client::Msg>> for OriginChannel {
    fn from(channel: Channel<client::Msg>) -> Self {
        let (inbox, outbox) = channel.split();
        Self { inbox: Inbox::new(inbox), outbox }
    }
}

/// Returns a little after the workload has closed a channel, so that what it had sent before can still be passed on.
pub(super) async fn abandoned(closed: &CancellationToken) {
    closed.cancelled().await;
    tokio::time::sleep(CLOSE_TIMEOUT).await;
}

/// Passes on the workload's input until it closes the channel. If the origin has gone, [`download`] says so.
///
/// It fails if the input holds a secret.
pub(super) async fn upload(
    from: &mut Inbox,
    to: &ChannelWriteHalf<client::Msg>,
    mut search: InputSearch<'_>,
    progress: &Progress,
) -> Result<(), Refusal> {
    while let Some(message) = from.next().await {
        let _ = match message {
            ChannelMsg::Data { data } => {
                search.check(&data).await?;
                progress.bytes.fetch_add(data.len() as u64, Relaxed);
                to.data_bytes(data).await
            }
            ChannelMsg::Eof => to.eof().await,
            ChannelMsg::WindowChange { col_width, row_height, pix_width, pix_height } => {
                to.window_change(col_width, row_height, pix_width, pix_height).await
            }
            // Another name would be text that no rule has read.
            ChannelMsg::Signal { signal } if !matches!(signal, Sig::Custom(_)) => to.signal(signal).await,
            // A second command is among these.
            _ => Ok(()),
        };
    }
    Ok(())
}

/// Passes on the origin's output until it closes the channel. If the workload has gone, [`upload`] says so.
pub(super) async fn download(
    from: &mut Inbox,
    to: &ChannelWriteHalf<server::Msg>,
    started: &Started,
    exchange: &mut Exchange,
) -> Result<Option<Exit>, Refusal> {
    // Each packet is scrubbed alone and keeps its length, since the workload may be waiting for its last byte.
    let scrubbed = |data: Bytes| match started.scrubber.as_ref().map(|scrubber| scrubber.scrub(&data, true)) {
        Some(Cow::Owned(clean)) => Bytes::from(clean),
        _ => data.clone(),
    };
    let is_forward = matches!(started.call.request, Request::LocalForward(_) | Request::RemoteForward(_));
    let mut exit = None;
    loop {
        let lost = || Reason::UpstreamConnect.refuse("the connection to the server was lost");
        match from.unread.wait().await.ok_or_else(lost)? {
            ChannelMsg::Data { data } => {
                exchange.bytes_down += data.len() as u64;
                let _ = to.data_bytes(scrubbed(data)).await;
            }
            ChannelMsg::ExtendedData { data, ext } => {
                exchange.bytes_down += data.len() as u64;
                let _ = to.extended_data_bytes(ext, scrubbed(data)).await;
            }
            // A command's output ends only after its status. A client may answer that end with a close, which russh
            // confirms at once, and the status would be lost.
            ChannelMsg::Eof if is_forward => _ = to.eof().await,
            ChannelMsg::ExitStatus { exit_status } => {
                exchange.exit_status = Some(exit_status);
                exit = Some(Exit::Status(exit_status));
            }
            ChannelMsg::ExitSignal { signal_name, core_dumped, .. } => {
                exit = Some(Exit::Signal { signal: signal_name, core_dumped });
            }
            ChannelMsg::Failure => return Err(Reason::UpstreamConnect.refuse("the server would not start it")),
            ChannelMsg::Close => return Ok(exit),
            _ => {}
        }
    }
}
