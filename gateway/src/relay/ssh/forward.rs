//! Forwarded ports: `ssh -L`, `-W` and `-J` in one direction, and `ssh -R` in the other.
//!
//! Each connection takes the request path, and is then relayed unread.

use std::sync::Arc;

use keyweir_config::refusal::{Reason, Refusal};
use russh::{ChannelOpenFailure, client, server};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{
    channel::{self, OriginChannel, WorkloadChannel},
    connection::{Connection, Refused, Started},
    leaks::InputSearch,
    origin::Origin,
};
use crate::{
    audit::record::Outcome,
    inspect::ssh::{Place, Request},
    relay::path::Exchange,
};

/// What the origin is told of where a forwarded connection comes from. The workload's own words stay here.
const OWN_ADDRESS: &str = "127.0.0.1";

/// A place at which the origin listens for the workload.
#[derive(Clone)]
pub(super) struct Listener {
    origin: Arc<Origin>,
    /// What a person has approved for it, which covers the connections that come in.
    approved_scope: Option<String>,
}

/// A connection that has come in at such a place.
pub(super) struct Incoming {
    pub place: Place,
    pub peer: Place,
    pub channel: OriginChannel,
    pub reply: client::ChannelOpenHandle,
}

/// Has the origin connect somewhere, and relays that connection.
pub(super) async fn connect(
    connection: &Connection,
    request: Request,
    workload: WorkloadChannel,
    reply: server::ChannelOpenHandle,
) {
    let opening = async {
        let (started, mut exchange) = connection.start(connection.call(request)).await?;
        match open_at_origin(connection, &started).await {
            Ok(origin) => Ok((started, exchange, origin)),
            Err(refusal) => {
                exchange.cut(&refusal);
                Err(Refused { refusal, id: started.id })
            }
        }
    };
    match workload.closed.run_until_cancelled(opening).await {
        Some(Ok((started, exchange, origin))) => {
            reply.accept().await;
            relay(connection, &started, exchange, workload, origin).await;
        }
        Some(Err(refused)) => {
            let has_failed = refused.refusal.status().is_server_error();
            let kind = if has_failed {
                ChannelOpenFailure::ConnectFailed
            } else {
                ChannelOpenFailure::AdministrativelyProhibited
            };
            reply.reject(ChannelOpenFailure::Other { code: kind.code(), reason: refused.to_string() }).await;
        }
        None => {}
    }
}

/// Has the origin listen. `reply` is told whether it does.
pub(super) async fn listen(connection: &Connection, request: Request, reply: oneshot::Sender<bool>) {
    let Ok((started, mut exchange)) = connection.start(connection.call(request)).await else { return };
    let Request::RemoteForward(place) = &started.call.request else { return };
    let approved_scope = started.permit.approval_scope().map(Into::into);
    let listening = started.origin.handle.tcpip_forward(place.host.as_str(), place.port);
    match connection.in_time(listening).await {
        Ok(_) => {
            connection
                .listeners
                .lock()
                .insert(place.clone(), Listener { origin: started.origin.clone(), approved_scope });
            exchange.outcome = Some(Outcome::Complete);
            let _ = reply.send(true);
        }
        Err(refusal) => exchange.cut(&refusal),
    }
}

pub(super) async fn stop_listening(connection: &Connection, place: Place, reply: oneshot::Sender<bool>) {
    let Some(listener) = connection.listeners.lock().remove(&place) else { return };
    let stopped = connection.in_time(listener.origin.handle.cancel_tcpip_forward(place.host, place.port)).await;
    let _ = reply.send(stopped.is_ok());
}

/// Hands the workload a connection that has come in, if the rules still allow its place.
pub(super) async fn take_incoming(connection: &Connection, incoming: Box<Incoming>) {
    let Incoming { place, peer, channel: origin_channel, reply } = *incoming;
    let Some(Listener { origin, approved_scope }) = connection.listeners.lock().get(&place).cloned() else { return };
    let mut call = connection.call(Request::RemoteForward(place.clone()));
    call.approved_scope = approved_scope;
    let Ok((mut cleared, id)) = connection.admit(&mut call).await else { return };
    let memory = match channel::reserve(&connection.session) {
        Ok(memory) => memory,
        Err(refusal) => return cleared.exchange.cut(&refusal),
    };
    let opened = connection.workload.channel_open_forwarded_tcpip(place.host, place.port, peer.host, peer.port).await;
    let Ok(opened) = opened else { return reply.reject(ChannelOpenFailure::ConnectFailed).await };
    reply.accept().await;
    let workload = WorkloadChannel::new(opened, CancellationToken::new(), memory);
    let started = connection.started(id, call, cleared.permit, origin);
    relay(connection, &started, cleared.exchange, workload, origin_channel).await;
}

async fn open_at_origin(connection: &Connection, started: &Started) -> Result<OriginChannel, Refusal> {
    let Request::LocalForward(place) = &started.call.request else {
        return Err(Reason::CommandNotAllowed.refuse("only a TCP port can be forwarded"));
    };
    let opening = started.origin.handle.channel_open_direct_tcpip(place.host.as_str(), place.port, OWN_ADDRESS, 0);
    Ok(connection.in_time(opening).await?.into())
}

async fn relay(
    connection: &Connection,
    started: &Started,
    mut exchange: Exchange,
    mut workload: WorkloadChannel,
    mut origin: OriginChannel,
) {
    let (search, progress) = (InputSearch::new(connection, started), exchange.progress.clone());
    tokio::select! {
        biased;
        _ = connection.until_withdrawn(started) => exchange.outcome = Some(Outcome::RulesChanged),
        downloaded = channel::download(&mut origin.inbox, &workload.outbox, started, &mut exchange) => match downloaded {
            Ok(_) => exchange.outcome = Some(Outcome::Complete),
            Err(refusal) => exchange.cut(&refusal),
        },
        // Either side may be the first to close a connection that has done its work.
        uploaded = channel::upload(&mut workload.inbox, &origin.outbox, search, &progress) => match uploaded {
            Ok(()) => exchange.outcome = Some(Outcome::Complete),
            Err(refusal) => exchange.cut(&refusal),
        },
        () = channel::abandoned(&workload.closed) => {}
    }
    drop(exchange);
    let _ = tokio::join!(origin.outbox.close(), workload.outbox.close());
}
