//! A session channel, which carries one command, shell or subsystem.

use keyweir_config::refusal::{Reason, Refusal};
use russh::{ChannelMsg, Error, Pty};

use super::{
    channel::{self, Exit, Inbox, OriginChannel, STDERR, WORKLOAD_WINDOW, WorkloadChannel},
    connection::{Connection, Refused, Started},
    leaks::InputSearch,
    push,
};
use crate::{audit::record::Outcome, inspect::ssh::Request, relay::path::Exchange};

/// A shell's status for a command that it may not run.
const REFUSED_STATUS: u32 = 126;
/// ssh's own status for a connection that has failed.
const FAILED_STATUS: u32 = 255;
/// The only variable that is passed on, and its only values. Without it, git uses its older and slower protocol.
const GIT_PROTOCOL: &str = "GIT_PROTOCOL";
const GIT_VERSIONS: [&str; 3] = ["version=0", "version=1", "version=2"];
/// For a terminal whose own name is not a plain one.
const PLAIN_TERMINAL: &str = "xterm";
const MAX_TERMINAL_NAME_LENGTH: usize = 32;

/// What the workload has asked for ahead of its command.
#[derive(Default)]
struct Setup {
    terminal: Option<Terminal>,
    git_version: Option<String>,
    /// sshd lets a client send nothing before its command. The gateway's window is open from the start.
    input: Vec<u8>,
    has_too_much_input: bool,
    has_input_ended: bool,
}

struct Terminal {
    name: String,
    columns: u32,
    rows: u32,
    modes: Vec<(Pty, u32)>,
}

/// Why the copying of a command's input and output has stopped.
enum End {
    OriginClosed(Option<Exit>),
    WorkloadClosed,
    Cut(Refusal),
    PushRejected(push::Rejected),
}

pub(super) async fn serve(connection: &Connection, mut workload: WorkloadChannel) {
    let ended = run(connection, &mut workload).await;
    let answered = async {
        match ended {
            Ok(Some(Exit::Status(status))) => _ = workload.outbox.exit_status(status).await,
            Ok(Some(Exit::Signal { signal, core_dumped })) => {
                let id = workload.outbox.id();
                let _ = connection.workload.exit_signal_request(id, signal, core_dumped, "".into(), "".into()).await;
            }
            Ok(None) => {}
            Err(refused) => {
                let status = if refused.refusal.status().is_server_error() { FAILED_STATUS } else { REFUSED_STATUS };
                let _ = workload.outbox.extended_data_bytes(STDERR, format!("{refused}\n")).await;
                let _ = workload.outbox.exit_status(status).await;
            }
        }
        let _ = workload.outbox.eof().await;
        let _ = workload.outbox.close().await;
    };
    tokio::select! {
        () = answered => {}
        () = workload.closed.cancelled() => {}
    }
}

/// Returns how the command has ended, if it ran to its end and the origin has said so. By then it is on record.
async fn run(connection: &Connection, workload: &mut WorkloadChannel) -> Result<Option<Exit>, Refused> {
    let Some((request, mut setup)) = read_request(connection, &mut workload.inbox).await else { return Ok(None) };
    let mut call = connection.call(request);
    call.wants_terminal = setup.terminal.is_some();
    // A client may close the channel straight after its last input, and still means the command to run.
    let closed = workload.closed.clone();
    let (started, mut exchange) = tokio::select! {
        started = connection.start(call) => started?,
        () = channel::abandoned(&closed) => return Ok(None),
    };
    let refused = |refusal| Refused { refusal, id: started.id.clone() };
    setup.return_input(&mut workload.inbox).inspect_err(|refusal| exchange.cut(refusal)).map_err(refused)?;

    let opened = connection.in_time(started.origin.handle.channel_open_session()).await;
    let mut origin = OriginChannel::from(opened.inspect_err(|refusal| exchange.cut(refusal)).map_err(refused)?);
    let ended = tokio::select! {
        biased;
        refusal = connection.until_withdrawn(&started) => {
            exchange.outcome = Some(Outcome::RulesChanged);
            Err(refused(refusal))
        }
        ended = relay(connection, &started, setup, workload, &mut origin, &mut exchange) => ended,
        // The relay may be waiting for a person, or for an origin that reads nothing.
        () = channel::abandoned(&closed) => Ok(None),
    };
    drop(exchange);
    let _ = origin.outbox.close().await;
    ended
}

/// Reads the channel up to the request that starts something. `None` if it is closed before.
async fn read_request(connection: &Connection, inbox: &mut Inbox) -> Option<(Request, Setup)> {
    let mut setup = Setup::default();
    // The client has had its no already. This puts it on record.
    let record = async |kind| drop(connection.admit(&mut connection.call(Request::OtherForward(kind))).await);
    loop {
        match inbox.next().await? {
            ChannelMsg::Exec { command, .. } => return Some((Request::Command(command), setup)),
            ChannelMsg::RequestShell { .. } => return Some((Request::Shell, setup)),
            ChannelMsg::RequestSubsystem { name, .. } => return Some((Request::Subsystem(name), setup)),
            ChannelMsg::RequestPty { term, col_width, row_height, terminal_modes, .. } => {
                let name = if is_plain_name(&term) { term } else { PLAIN_TERMINAL.into() };
                setup.terminal = Some(Terminal { name, columns: col_width, rows: row_height, modes: terminal_modes });
            }
            ChannelMsg::SetEnv { variable_name, variable_value, .. }
                if variable_name == GIT_PROTOCOL && GIT_VERSIONS.contains(&variable_value.as_str()) =>
            {
                setup.git_version = Some(variable_value);
            }
            ChannelMsg::Data { data } => setup.keep_input(&data),
            ChannelMsg::Eof => setup.has_input_ended = true,
            ChannelMsg::AgentForward { .. } => record("agent").await,
            ChannelMsg::RequestX11 { .. } => record("X11").await,
            _ => {}
        }
    }
}

impl Setup {
    fn keep_input(&mut self, data: &[u8]) {
        self.has_too_much_input |= self.input.len() + data.len() > WORKLOAD_WINDOW as usize;
        if !self.has_too_much_input {
            self.input.extend_from_slice(data);
        }
    }

    /// Has the input that came before the command read as if it had come after it.
    fn return_input(&mut self, inbox: &mut Inbox) -> Result<(), Refusal> {
        if self.has_too_much_input {
            let limit = WORKLOAD_WINDOW >> 10;
            return Err(Reason::TooLarge.refuse(format!("at most {limit} KiB of input may come before the command")));
        }
        if !self.input.is_empty() {
            inbox.put_back(ChannelMsg::Data { data: std::mem::take(&mut self.input).into() });
        }
        if self.has_input_ended {
            inbox.put_back(ChannelMsg::Eof);
        }
        Ok(())
    }
}

fn is_plain_name(name: &str) -> bool {
    name.len() <= MAX_TERMINAL_NAME_LENGTH
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.+_".contains(&byte))
}

/// Starts the command, and copies its input and output.
async fn relay(
    connection: &Connection,
    started: &Started,
    setup: Setup,
    workload: &mut WorkloadChannel,
    origin: &mut OriginChannel,
    exchange: &mut Exchange,
) -> Result<Option<Exit>, Refused> {
    // If this fails, the connection is lost, and the download says so.
    let _ = send_request(started, setup, origin).await;
    let progress = exchange.progress.clone();
    let mut push_exchange = None;
    let upload = async {
        let mut search = InputSearch::new(connection, started);
        if started.call.verdict.is_push {
            match push::admit(connection, started, &mut workload.inbox, &mut search, &origin.outbox).await {
                Ok(admitted) => push_exchange = admitted,
                Err(rejected) => return End::PushRejected(rejected),
            }
        }
        let progress = push_exchange.as_ref().map_or(&progress, |exchange| &exchange.progress);
        let uploaded = channel::upload(&mut workload.inbox, &origin.outbox, search, progress).await;
        uploaded.map_or_else(End::Cut, |()| End::WorkloadClosed)
    };
    let end = tokio::select! {
        biased;
        downloaded = channel::download(&mut origin.inbox, &workload.outbox, started, exchange) => {
            downloaded.map_or_else(End::Cut, End::OriginClosed)
        }
        end = upload => end,
    };
    let exchanges = [exchange].into_iter().chain(push_exchange.as_mut());
    match end {
        End::OriginClosed(exit) => {
            exchanges.for_each(|exchange| exchange.outcome = Some(Outcome::Complete));
            Ok(exit)
        }
        End::WorkloadClosed => Ok(None),
        End::Cut(refusal) => {
            exchanges.for_each(|exchange| exchange.cut(&refusal));
            Err(Refused { refusal, id: started.id.clone() })
        }
        End::PushRejected(rejected) => {
            exchanges.for_each(|exchange| exchange.outcome = Some(Outcome::Refused));
            rejected.report(workload).await
        }
    }
}

async fn send_request(started: &Started, setup: Setup, origin: &OriginChannel) -> Result<(), Error> {
    let origin = &origin.outbox;
    if let Some(terminal) = setup.terminal {
        origin.request_pty(false, &terminal.name, terminal.columns, terminal.rows, 0, 0, &terminal.modes).await?;
    }
    if let Some(version) = setup.git_version {
        origin.set_env(false, GIT_PROTOCOL, version).await?;
    }
    match &started.call.request {
        Request::Command(command) => origin.exec(true, command.as_slice()).await,
        Request::Subsystem(name) => origin.request_subsystem(true, name.as_str()).await,
        Request::Shell => origin.request_shell(true).await,
        _ => origin.close().await,
    }
}
