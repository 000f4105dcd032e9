//! The mode "postgres": the workload logs in to the gateway with a placeholder, and the gateway logs in to the server.
//!
//! The login passes the request path, and so does each statement after it.

mod cancel;
mod client;
mod connection;
mod downward;
mod error;
mod leaks;
mod login;
pub mod opening;
pub mod parser_threads;
mod peer;
mod pipeline;
mod server;
mod statement;
mod upward;
pub mod wire;

use std::{io::ErrorKind, sync::Arc};

use bytes::Bytes;
use http::StatusCode;
use keyweir_broker::{Lease, scrub::Scrubber};
use keyweir_config::{
    policy::{ApprovedPermit, Target},
    refusal::{Reason, Refusal},
    schema::DatabaseTls,
};
use tokio::{
    io::AsyncWriteExt,
    time::{Instant, timeout_at},
};

use self::{
    cancel::Registration,
    connection::{Connection, Ending},
    error::SqlError,
    login::LoginCall,
    opening::{Opening, Startup},
    peer::{Peer, READ_BUFFER_SIZE},
    server::{LoggedIn, LoginFailure},
};
pub use self::{login::Database, statement::StatementCall};
use super::{
    Dialled,
    path::{self, Cleared, credential_unavailable},
};
use crate::{
    inspect::sql::rules,
    session::{ActiveConfig, Session},
    stream::Stream,
    upstream::Checked,
};

/// What one connection's buffers hold, both ways.
const BUFFERS_SIZE: usize = 4 * READ_BUFFER_SIZE;
const TOO_SLOW: &str = "the login took longer than `[limits] handshake`";

pub async fn serve(session: &Arc<Session>, stream: impl Stream, dialled: &Dialled) {
    let limits = session.gateway.active().config.limits;
    let deadline = Instant::now() + limits.handshake.0;
    let mut client = match timeout_at(deadline, client::accept(session, &dialled.host, Box::new(stream))).await {
        Ok(Ok(client)) => client,
        // It only looked whether the port is open.
        Ok(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => return,
        Ok(Err(error)) => return dialled.refuse(session, "handshake_failed", &error.to_string()),
        Err(_) => return dialled.refuse(session, "handshake_failed", TOO_SLOW),
    };
    let mut buffers = session.memory.for_buffers(&limits);
    let greeted = async {
        buffers.grow(BUFFERS_SIZE)?;
        let Some(opening) = client.reader.opening().await? else { return Ok(None) };
        match Opening::read(opening)? {
            Opening::Cancel(key) => cancel::serve(session, dialled, key).await,
            Opening::Startup(startup) => {
                return Ok(client::ask_password(&mut client, &startup).await?.map(|password| (startup, password)));
            }
        }
        Ok(None)
    };
    let greeted = timeout_at(deadline, greeted).await.unwrap_or_else(|_| Err(Reason::BodyTimeout.refuse(TOO_SLOW)));
    let last_error = match greeted {
        Ok(Some((startup, password))) => {
            log_in_and_relay(session, &mut client, dialled, &startup, password).await.err()
        }
        Ok(None) => None,
        Err(refusal) => {
            let mut report = database_at(session, &session.gateway.active(), dialled, "").report(session);
            let refusal = report.deny(session, refusal).await;
            Some(SqlError::new(&refusal, &report.id).fatal())
        }
    };
    let close = async {
        client.send(&last_error.unwrap_or_default()).await?;
        client.writer.shutdown().await
    };
    let _ = tokio::time::timeout(limits.handshake.0, close).await;
}

/// It fails with the error for the client, if that still can be sent one.
async fn log_in_and_relay(
    session: &Arc<Session>,
    client: &mut Peer,
    dialled: &Dialled,
    startup: &Startup,
    password: Bytes,
) -> Result<(), Bytes> {
    let active = session.gateway.active();
    let database = database_at(session, &active, dialled, &startup.database);
    let mut report = database.report(session);
    let mut call = LoginCall { database: &database, startup, password, checked: None };
    let admitted = tokio::select! {
        biased;
        admitted = path::admit(session, &active, &mut call, &mut report) => admitted,
        () = client.reader.until_closed() => return Ok(()),
    };
    let fatal = |refusal: &Refusal| SqlError::new(refusal, &report.id).fatal();
    let Cleared { permit, lease, mut exchange, .. } = admitted.map_err(|refusal| fatal(&refusal))?;
    let mut fail = |refusal: Refusal| {
        exchange.fail(&refusal);
        fatal(&refusal)
    };
    let missing = || fail(credential_unavailable("the provider has no password"));
    let (lease, mut checked) = lease.zip(call.checked).ok_or_else(missing)?;

    let is_read_only = rules::is_read_only(permit.provider(), session.identity.options.warn);
    let logged_in = log_in(&active, &permit, &mut checked, startup, is_read_only, &lease).await;
    let scrubber = scrubber(session, &active, &permit).filter(|_| lease.is_password_distinctive());
    let scrubbed = |bytes: &[u8]| scrubber.as_ref().map_or(bytes.to_vec(), |it| it.scrub(bytes, true).into_owned());
    let LoggedIn { mut server, greeting, cancel_key, terms } = logged_in.map_err(|failure| {
        let own_error = fail(*failure.refusal);
        failure.response.map_or(own_error, |response| scrubbed(&response).into())
    })?;
    let addresses = checked.addresses.clone();
    let registration = Registration::new(session, database.target.clone(), checked, cancel_key).map_err(fail)?;
    drop((active, lease));

    let authenticated = wire::message(b'R', &[&0_u32.to_be_bytes()]);
    let (key, ready) = (wire::message(b'K', &[&registration.client_key]), wire::message(b'Z', &[b"I"]));
    if client.send(&[authenticated, scrubbed(&greeting).into(), key, ready].concat()).await.is_err() {
        return Ok(());
    }
    exchange.status = Some(StatusCode::OK);
    let connection = Connection {
        session: session.clone(),
        database,
        login_id: report.id.clone(),
        permit,
        addresses,
        terms,
        scrubber,
        registration,
        pipeline: Default::default(),
        answered: Default::default(),
    };
    connection.relay(client, &mut server, exchange).await.map_or(Ok(()), Err)
}

/// Logs in to the server. If that refuses the password and its source has a newer one, it tries once more.
async fn log_in(
    active: &ActiveConfig,
    permit: &ApprovedPermit,
    checked: &mut Checked,
    startup: &Startup,
    is_read_only: bool,
    lease: &Lease,
) -> Result<LoggedIn, LoginFailure> {
    let (target, user) = (permit.target(), permit.provider().rules.user.as_deref().unwrap_or_default());
    let mut renewed = None;
    loop {
        let (upstream, current) = (&active.upstream, renewed.as_ref().unwrap_or(lease));
        let server = server::connect(upstream, target, checked).await?;
        let logging_in = server::log_in(server, startup, user, is_read_only, current);
        let failure = match upstream.dialler.in_time(&target.host, logging_in).await? {
            Ok(logged_in) => {
                current.accepted();
                return Ok(logged_in);
            }
            Err(failure) => failure,
        };
        if failure.refusal.reason != Reason::CredentialUnavailable || renewed.is_some() {
            return Err(failure);
        }
        renewed = Some(lease.renew().await.ok().flatten().ok_or(failure)?);
    }
}

fn database_at(session: &Session, active: &ActiveConfig, dialled: &Dialled, name: &str) -> Database {
    let provider = session.profile(active).ok().and_then(|profile| profile.provider(&dialled.host, dialled.port));
    let tls = provider.is_none_or(|provider| provider.rules.tls != Some(DatabaseTls::Off));
    Database { target: Target { tls, host: dialled.host.clone(), port: dialled.port }, name: name.into() }
}

fn scrubber(session: &Session, active: &ActiveConfig, permit: &ApprovedPermit) -> Option<Arc<Scrubber>> {
    let name = &permit.provider().name;
    Some(session.scrubber(name, &*session.credential(active, name)?, &*session.placeholder(name)?))
}
