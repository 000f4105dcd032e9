//! The mode `ssh`: the gateway is an SSH server to the workload, and an SSH client to the origin.
//!
//! The workload's login needs no key, since its connection already shows its session. Each command, shell, subsystem
//! and forward then takes the request path. The origin is dialled only once one of them has passed.

mod call;
mod channel;
mod command;
mod connection;
mod forward;
mod leaks;
mod origin;
mod push;
mod workload;

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use keyweir_config::{
    policy::Target,
    refusal::{Reason, Refusal},
    schema::Mode,
};
use russh::{Disconnect, Error, server};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

pub use self::call::SshCall;
use self::{connection::Connection, workload::Event};
use super::Dialled;
use crate::{
    session::{ActiveConfig, Session},
    stream::Stream,
    text::label,
};

/// How long a side that is being closed gets to take what is still on its way.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_FAILED: &str = "handshake_failed";
const TOO_SLOW: &str = "its SSH login took longer than `[limits] handshake`";

/// Why the gateway stops serving a connection.
enum End {
    /// The workload has left, or has sent what cannot be read.
    Closed(Result<(), Error>),
    TooSlow,
    /// The workload has passed a limit.
    Refused(Refusal),
    /// The workload has done nothing wrong, and is told this.
    Dismissed(&'static str),
}

pub async fn serve(session: &Arc<Session>, client: impl Stream, dialled: &Dialled) {
    let limits = session.gateway.active().config.limits;
    let (sender, mut events) = mpsc::unbounded_channel();
    let target = Target { tls: false, host: dialled.host.clone(), port: dialled.port };
    let handler = match workload::Handler::new(session.clone(), sender.clone()) {
        Ok(handler) => handler,
        Err(refusal) => return dialled.refuse(session, refusal.reason.as_str(), &refusal.message),
    };
    let deadline = Instant::now() + limits.handshake.0;
    let (handle, protocol) =
        match timeout_at(deadline, server::start_stream(workload::config(session), client, handler)).await {
            Ok(Ok(started)) => started,
            Ok(Err(error)) => return record_close(session, dialled, Err(error), false),
            Err(_) => return dialled.refuse(session, HANDSHAKE_FAILED, TOO_SLOW),
        };
    let mut protocol = Box::pin(protocol);
    let connection = Connection::new(session.clone(), target, handle, sender);
    let mut work = FuturesUnordered::new();
    let mut is_logged_in = false;

    let end = loop {
        tokio::select! {
            biased;
            Some(event) = events.recv() => match event {
                Event::LoggedIn => is_logged_in = true,
                Event::Refused(refusal) => break End::Refused(refusal),
                Event::Asked(asked) => work.push(answer(&connection, asked)),
            },
            Some(()) = work.next() => {}
            result = &mut protocol => break End::Closed(result),
            () = sleep_until(deadline), if !is_logged_in => break End::TooSlow,
            why = until_unwanted(&connection), if is_logged_in && work.is_empty() => break End::Dismissed(why),
        }
    };
    let farewell = match end {
        End::Closed(result) => {
            // These may have come in the same turn as the close.
            while let Ok(event) = events.try_recv() {
                match event {
                    Event::LoggedIn => is_logged_in = true,
                    Event::Refused(refusal) => dialled.refuse(session, refusal.reason.as_str(), &refusal.message),
                    Event::Asked(_) => {}
                }
            }
            record_close(session, dialled, result, is_logged_in);
            None
        }
        End::TooSlow => return dialled.refuse(session, HANDSHAKE_FAILED, TOO_SLOW),
        End::Refused(refusal) => {
            dialled.refuse(session, refusal.reason.as_str(), &refusal.message);
            Some(refusal.message)
        }
        End::Dismissed(why) => Some(why.into()),
    };
    if let Some(why) = farewell {
        let told = connection.workload.disconnect(Disconnect::ByApplication, format!("keyweir: {why}"), "en".into());
        let _ = timeout(CLOSE_TIMEOUT, async { tokio::join!(told, &mut protocol) }).await;
    }
    // This closes every channel, so that the work ends. A command may still have to log in, and pass on its input.
    drop((protocol, events));
    let _ = timeout(3 * CLOSE_TIMEOUT, work.count()).await;
    let _ = timeout(CLOSE_TIMEOUT, connection.log_out()).await;
}

fn answer(connection: &Connection, asked: workload::Asked) -> BoxFuture<'_, ()> {
    use workload::Asked;
    match asked {
        Asked::Session(channel) => command::serve(connection, channel).boxed(),
        Asked::Connect { request, channel, reply } => forward::connect(connection, request, channel, reply).boxed(),
        Asked::Listen { request, reply } => forward::listen(connection, request, reply).boxed(),
        Asked::StopListening { place, reply } => forward::stop_listening(connection, place, reply).boxed(),
        Asked::Incoming(incoming) => forward::take_incoming(connection, incoming).boxed(),
    }
}

/// Returns why a connection on which nothing runs is to be closed.
async fn until_unwanted(connection: &Connection) -> &'static str {
    let Connection { session, target, .. } = connection;
    let is_listed = |active: &Arc<ActiveConfig>| {
        let provider = session.profile(active).ok().and_then(|profile| profile.provider(&target.host, target.port));
        provider.is_some_and(|provider| provider.rules.mode == Mode::Ssh)
    };
    let is_draining = async {
        session.gateway.draining.cancelled().await;
        // A client that has just logged in is about to send its command.
        sleep(CLOSE_TIMEOUT).await;
    };
    tokio::select! {
        () = session.gateway.until_withdrawn(is_listed) => "the rules no longer allow this host",
        () = is_draining => "the gateway is stopping",
    }
}

/// Records a connection that has ended before its login, or on a message that cannot be read.
fn record_close(session: &Session, dialled: &Dialled, result: Result<(), Error>, is_logged_in: bool) {
    let (reason, detail) = match result {
        Ok(()) | Err(Error::IO(_) | Error::Disconnect | Error::HUP) if is_logged_in => return,
        Ok(()) | Err(Error::IO(_) | Error::Disconnect | Error::HUP) => {
            (HANDSHAKE_FAILED, "the client left before its SSH login; it may not trust the session's host key".into())
        }
        Err(Error::Version) => ("unknown_protocol", "it did not speak SSH 2, and the port is in mode \"ssh\"".into()),
        Err(Error::PacketSize(size)) => (Reason::TooLarge.as_str(), format!("an SSH packet cannot have {size} bytes")),
        Err(error) => {
            let reason = if is_logged_in { Reason::UnreadableBody.as_str() } else { HANDSHAKE_FAILED };
            (reason, format!("an SSH message cannot be accepted: {}", label(&error.to_string())))
        }
    };
    dialled.refuse(session, reason, &detail);
}
