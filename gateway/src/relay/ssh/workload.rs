//! The SSH server that the workload talks to. It holds the workload to its limits, and passes on what it asks for.

use std::{borrow::Cow, collections::HashMap, sync::Arc};

use keyweir_config::refusal::{Reason, Refusal};
use russh::{
    Channel, ChannelId, ChannelOpenFailure, Disconnect, Error, Pty, Sig, SshId, kex,
    server::{self, Auth, ChannelOpenHandle, Msg, VerifiedPublicKey},
};
use tokio::sync::{mpsc::UnboundedSender, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    channel::{self, WorkloadChannel},
    forward::Incoming,
};
use crate::{
    inspect::ssh::{Place, Request},
    memory::MemoryReservation,
    session::Session,
};

/// The buffers for the packets of the workload's connection and the origin's.
const CONNECTION_BYTES: usize = 1 << 20;
/// What russh keeps, until the connection ends, of a channel that the gateway has closed, and of each of its messages.
const CLOSED_CHANNEL_BYTES: usize = 512;
const CLOSED_MESSAGE_BYTES: usize = 256;
/// Those that take little time. With a large Diffie-Hellman group, a workload could keep a network thread busy.
const KEY_EXCHANGES: &[kex::Name] = &[
    kex::MLKEM768X25519_SHA256,
    kex::CURVE25519,
    kex::CURVE25519_PRE_RFC_8731,
    kex::ECDH_SHA2_NISTP256,
    kex::EXTENSION_SUPPORT_AS_CLIENT,
    kex::EXTENSION_SUPPORT_AS_SERVER,
    kex::EXTENSION_OPENSSH_STRICT_KEX_AS_CLIENT,
    kex::EXTENSION_OPENSSH_STRICT_KEX_AS_SERVER,
];

pub(super) enum Event {
    LoggedIn,
    /// The workload has passed a limit, and its connection ends.
    Refused(Refusal),
    Asked(Asked),
}

pub(super) enum Asked {
    /// A channel for a command, a shell or a subsystem.
    Session(WorkloadChannel),
    Connect {
        request: Request,
        channel: WorkloadChannel,
        reply: ChannelOpenHandle,
    },
    Listen {
        request: Request,
        reply: oneshot::Sender<bool>,
    },
    StopListening {
        place: Place,
        reply: oneshot::Sender<bool>,
    },
    /// This one comes from the origin.
    Incoming(Box<Incoming>),
}

pub(super) struct Handler {
    session: Arc<Session>,
    events: UnboundedSender<Event>,
    channels: HashMap<ChannelId, ChannelUse>,
    memory: MemoryReservation,
}

/// What the workload has sent on one channel, apart from data, which the channel's window limits.
struct ChannelUse {
    messages: usize,
    request_bytes: usize,
    /// Cancelled when either side is done with the channel.
    closed: CancellationToken,
    _closes_on_drop: DropGuard,
}

pub(super) fn config(session: &Session) -> Arc<server::Config> {
    let mut config = server::Config::default();
    config.server_id = SshId::Standard("SSH-2.0-keyweir".into());
    config.keys = vec![keyweir_broker::ssh::host_key(&session.authority)];
    config.preferred.kex = Cow::Borrowed(KEY_EXCHANGES);
    config.window_size = channel::WORKLOAD_WINDOW;
    config.channel_buffer_size = channel::QUEUE_SLOTS;
    config.max_channels = channel::MAX_CHANNELS;
    // A command may be silent for as long as it likes.
    config.inactivity_timeout = None;
    Arc::new(config)
}

impl Handler {
    pub fn new(session: Arc<Session>, events: UnboundedSender<Event>) -> Result<Self, Refusal> {
        let mut memory = session.memory.for_buffers(&session.gateway.active().config.limits);
        memory.grow(CONNECTION_BYTES)?;
        Ok(Self { session, events, channels: HashMap::new(), memory })
    }

    fn ask(&self, asked: Asked) {
        let _ = self.events.send(Event::Asked(asked));
    }

    /// Takes on a new channel, if the session has the memory for it. If not, `reply` says so.
    async fn open(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
    ) -> Option<(WorkloadChannel, ChannelOpenHandle)> {
        let (id, closed) = (channel.id(), CancellationToken::new());
        match self.count_closed_channels().and_then(|()| channel::reserve(&self.session)) {
            Ok(memory) => {
                let _closes_on_drop = closed.clone().drop_guard();
                let used = ChannelUse { messages: 0, request_bytes: 0, closed: closed.clone(), _closes_on_drop };
                self.channels.insert(id, used);
                Some((WorkloadChannel::new(channel, closed, memory), reply))
            }
            Err(refusal) => {
                let (code, reason) = (ChannelOpenFailure::ResourceShortage.code(), format!("keyweir: {refusal}"));
                reply.reject(ChannelOpenFailure::Other { code, reason }).await;
                None
            }
        }
    }

    fn count_closed_channels(&mut self) -> Result<(), Refusal> {
        let is_closed = |used: &ChannelUse| used.closed.is_cancelled();
        let kept =
            |used: &ChannelUse| CLOSED_CHANNEL_BYTES + CLOSED_MESSAGE_BYTES * used.messages.min(channel::QUEUE_SLOTS);
        self.memory.grow(self.channels.values().filter(|used| is_closed(used)).map(kept).sum())?;
        self.channels.retain(|_, used| !is_closed(used));
        Ok(())
    }

    /// Counts a message that has been queued for its channel, with the `length` of its text.
    fn count(&mut self, id: ChannelId, length: usize, server: &mut server::Session) -> Result<(), Error> {
        let Some(used) = self.channels.get_mut(&id) else { return Ok(()) };
        used.messages += 1;
        used.request_bytes += length;
        if used.request_bytes > channel::MAX_REQUEST_BYTES {
            return self.refuse(Reason::TooLarge.refuse("the requests of one SSH channel are at most 256 KiB"), server);
        }
        Ok(())
    }

    fn refuse(&self, refusal: Refusal, server: &mut server::Session) -> Result<(), Error> {
        let message = format!("keyweir: {refusal}");
        let _ = self.events.send(Event::Refused(refusal));
        server.disconnect(Disconnect::ProtocolError, &message, "en")
    }

    /// Says yes at once to a command, a shell or a subsystem. A refusal then comes as its output, which clients show.
    fn accept(&mut self, id: ChannelId, length: usize, server: &mut server::Session) -> Result<(), Error> {
        server.channel_success(id)?;
        self.count(id, length, server)
    }

    fn decline(&mut self, id: ChannelId, length: usize, server: &mut server::Session) -> Result<(), Error> {
        server.channel_failure(id)?;
        self.count(id, length, server)
    }

    /// The protocol has these answered in order, so the connection waits for the answer.
    async fn listen(&mut self, request: Request) -> bool {
        let (reply, answer) = oneshot::channel();
        self.ask(Asked::Listen { request, reply });
        answer.await.unwrap_or(false)
    }

    async fn connect(&mut self, request: Request, channel: Channel<Msg>, reply: ChannelOpenHandle) {
        if let Some((channel, reply)) = self.open(channel, reply).await {
            self.ask(Asked::Connect { request, channel, reply });
        }
    }
}

impl server::Handler for Handler {
    type Error = Error;

    async fn auth_none(&mut self, _: &str) -> Result<Auth, Error> {
        Ok(Auth::Accept)
    }

    // Some libraries do not try without a key or a password. What they send goes nowhere.
    async fn auth_password(&mut self, _: &str, _: &str) -> Result<Auth, Error> {
        Ok(Auth::Accept)
    }

    async fn auth_publickey(&mut self, _: &str, _: VerifiedPublicKey<'_>) -> Result<Auth, Error> {
        Ok(Auth::Accept)
    }

    async fn auth_succeeded(&mut self, _: &mut server::Session) -> Result<(), Error> {
        let _ = self.events.send(Event::LoggedIn);
        Ok(())
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut server::Session,
    ) -> Result<(), Error> {
        if let Some((channel, reply)) = self.open(channel, reply).await {
            reply.accept().await;
            self.ask(Asked::Session(channel));
        }
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut server::Session,
    ) -> Result<(), Error> {
        self.connect(Request::LocalForward(Place { host: host.into(), port }), channel, reply).await;
        Ok(())
    }

    async fn channel_open_direct_streamlocal(
        &mut self,
        channel: Channel<Msg>,
        _: &str,
        reply: ChannelOpenHandle,
        _: &mut server::Session,
    ) -> Result<(), Error> {
        self.connect(Request::OtherForward("Unix socket"), channel, reply).await;
        Ok(())
    }

    async fn tcpip_forward(&mut self, host: &str, port: &mut u32, _: &mut server::Session) -> Result<bool, Error> {
        Ok(self.listen(Request::RemoteForward(Place { host: host.into(), port: *port })).await)
    }

    async fn cancel_tcpip_forward(&mut self, host: &str, port: u32, _: &mut server::Session) -> Result<bool, Error> {
        let (reply, answer) = oneshot::channel();
        self.ask(Asked::StopListening { place: Place { host: host.into(), port }, reply });
        Ok(answer.await.unwrap_or(false))
    }

    async fn streamlocal_forward(&mut self, _: &str, _: &mut server::Session) -> Result<bool, Error> {
        Ok(self.listen(Request::OtherForward("Unix socket")).await)
    }

    async fn exec_request(&mut self, id: ChannelId, command: &[u8], server: &mut server::Session) -> Result<(), Error> {
        self.accept(id, command.len(), server)
    }

    async fn shell_request(&mut self, id: ChannelId, server: &mut server::Session) -> Result<(), Error> {
        self.accept(id, 0, server)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        name: &str,
        server: &mut server::Session,
    ) -> Result<(), Error> {
        self.accept(id, name.len(), server)
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        terminal: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        modes: &[(Pty, u32)],
        server: &mut server::Session,
    ) -> Result<(), Error> {
        // After a no, ssh would exit and show no reason. So `check_terminal` refuses the command instead.
        self.accept(id, terminal.len() + size_of_val(modes), server)
    }

    async fn env_request(
        &mut self,
        id: ChannelId,
        name: &str,
        value: &str,
        server: &mut server::Session,
    ) -> Result<(), Error> {
        self.decline(id, name.len() + value.len(), server)
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        protocol: &str,
        cookie: &str,
        _: u32,
        server: &mut server::Session,
    ) -> Result<(), Error> {
        self.decline(id, protocol.len() + cookie.len(), server)
    }

    async fn agent_request(&mut self, id: ChannelId, server: &mut server::Session) -> Result<bool, Error> {
        self.count(id, 0, server).map(|()| false)
    }

    async fn signal(&mut self, id: ChannelId, signal: Sig, server: &mut server::Session) -> Result<(), Error> {
        self.count(id, if let Sig::Custom(name) = signal { name.len() } else { 0 }, server)
    }

    async fn window_change_request(
        &mut self,
        id: ChannelId,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        server: &mut server::Session,
    ) -> Result<(), Error> {
        self.count(id, 0, server)
    }

    async fn window_adjusted(&mut self, id: ChannelId, _: u32, server: &mut server::Session) -> Result<(), Error> {
        self.count(id, 0, server)
    }

    async fn channel_eof(&mut self, id: ChannelId, server: &mut server::Session) -> Result<(), Error> {
        self.count(id, 0, server)
    }

    /// Only a server has a standard error to send.
    async fn extended_data(
        &mut self,
        _: ChannelId,
        _: u32,
        _: &[u8],
        server: &mut server::Session,
    ) -> Result<(), Error> {
        self.refuse(Reason::UnreadableBody.refuse("an SSH client sends no extended data"), server)
    }

    async fn channel_close(&mut self, id: ChannelId, _: &mut server::Session) -> Result<(), Error> {
        self.channels.remove(&id);
        Ok(())
    }
}
