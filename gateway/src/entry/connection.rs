//! Finds out what a connection speaks, and takes it to the relay or the request path.

use std::{
    io::{self, ErrorKind},
    sync::Arc,
    time::{Duration, SystemTime},
};

use keyweir_broker::trust::KeyExchange;
use keyweir_config::{host::Host, refusal::Reason, schema::Mode};
use rustls::server::{Accepted, Acceptor};
use tokio::{
    io::AsyncReadExt,
    time::{Instant, timeout_at},
};
use tokio_rustls::server::StartHandshake;

use super::{Dialled, http};
use crate::{
    relay::{http::ClientConnection, postgres, ssh, tcp::relay},
    session::Session,
    stream::{Rewound, Stream, TlsSocket},
};

const TLS_HANDSHAKE: u8 = 0x16;
const HTTP2_START: &[u8] = b"PRI ";
/// On a port that no rule names, a silent client is taken to be waiting for a server that speaks first.
const UNLISTED_PORT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_HELLO_BYTES: usize = 128 << 10;

/// `named` is true if the client itself said the host, as in a CONNECT, and false if it was looked up.
pub async fn serve(session: Arc<Session>, stream: impl Stream, dialled: Dialled, named: bool) {
    tokio::select! {
        biased;
        () = take_by_protocol(session.clone(), stream, dialled, named) => {}
        () = session.until_grace_runs_out() => {}
    }
}

async fn take_by_protocol(session: Arc<Session>, mut stream: impl Stream, mut dialled: Dialled, named: bool) {
    let mode_of = |host: &Host| {
        let active = session.gateway.active();
        session.profile(&active).ok()?.provider(host, dialled.port).map(|provider| provider.rules.mode)
    };
    let mode = mode_of(&dialled.host);
    if mode == Some(Mode::Postgres) {
        return Box::pin(postgres::serve(&session, stream, &dialled)).await;
    }
    if mode == Some(Mode::Tcp) {
        return Box::pin(relay(&session, stream, &dialled, Mode::Tcp)).await;
    }
    if mode == Some(Mode::Ssh) {
        return Box::pin(ssh::serve(&session, stream, &dialled)).await;
    }
    let (timeout, is_listed) = {
        let active = session.gateway.active();
        let uses_port = || {
            session.allowed_hosts.uses_port(&active.config, dialled.port)
                || session.profile(&active).is_ok_and(|profile| profile.uses_port(dialled.port))
        };
        (active.config.limits.handshake.0, matches!(dialled.port, 80 | 443) || uses_port())
    };
    let deadline = Instant::now() + timeout;
    let first_deadline = if is_listed { deadline } else { deadline.min(Instant::now() + UNLISTED_PORT_TIMEOUT) };
    let mut seen = Vec::with_capacity(2048);
    let _ = timeout_at(first_deadline, stream.read_buf(&mut seen)).await;
    let given = matches!(dialled.host, Host::Name(_)).then(|| dialled.host.clone());
    let mut client = ClientConnection {
        port: Some(dialled.port),
        names: given.clone().filter(|_| named).into_iter().collect(),
        ..ClientConnection::default()
    };

    if seen.first() != Some(&TLS_HANDSHAKE) {
        if !could_be_http(&seen) {
            let reason = if mode.is_some() { "unknown_protocol" } else { Reason::HostNotAllowed.as_str() };
            return dialled.refuse(&session, reason, "it sent neither TLS nor HTTP, and no `tcp` rule names it");
        }
        while seen.len() < HTTP2_START.len() && HTTP2_START.starts_with(&seen) {
            if !matches!(in_time(deadline, stream.read_buf(&mut seen)).await, Ok(1..)) {
                break;
            }
        }
        client.looked_up = given;
        let is_http2 = seen.starts_with(HTTP2_START);
        return http::serve_workload(session, Rewound::new(seen.into(), stream), is_http2, client, dialled).await;
    }

    let hello = match in_time(deadline, Box::pin(read_hello(&mut stream, &mut seen))).await {
        Ok(hello) => hello,
        Err(error) => return dialled.refuse(&session, "handshake_failed", &error.to_string()),
    };
    match hello.client_hello().server_name().map(str::parse) {
        Some(Ok(name)) => dialled.host = name,
        Some(Err(why)) => {
            return dialled.refuse(&session, Reason::BadHost.as_str(), &format!("its server name is malformed: {why}"));
        }
        None => {}
    }
    if mode_of(&dialled.host) == Some(Mode::Passthrough) && client.names.iter().all(|name| *name == dialled.host) {
        return Box::pin(relay(&session, Rewound::new(seen.into(), stream), &dialled, Mode::Passthrough)).await;
    }
    drop(seen);
    let handshake = Box::pin(async {
        let key_exchange = KeyExchange::for_client(hello.client_hello().named_groups().unwrap_or_default());
        let config = session.authority.server_config(&dialled.host, key_exchange, SystemTime::now());
        let handshake = StartHandshake::from_parts(*hello, TlsSocket(stream));
        // Unboxed, each `async fn` that the stream passes through would keep room for a copy of it.
        handshake.into_stream(config.map_err(io::Error::other)?).await.map(Box::new)
    });
    match in_time(deadline, handshake).await {
        Ok(tls) => {
            client.tls = true;
            client.names.push(dialled.host.clone());
            let is_http2 = tls.get_ref().1.alpn_protocol() == Some(b"h2");
            http::serve_workload(session, tls, is_http2, client, dialled).await;
        }
        Err(error) => {
            let detail =
                format!("the client broke off; it may not trust the session's CA, or may pin certificates: {error}");
            dialled.refuse(&session, "handshake_failed", &detail);
        }
    }
}

/// `seen` keeps every byte, for a connection that is passed through.
async fn read_hello(stream: &mut impl Stream, seen: &mut Vec<u8>) -> io::Result<Box<Accepted>> {
    let (mut acceptor, mut given) = (Acceptor::default(), 0);
    while seen.len() <= MAX_HELLO_BYTES {
        if given == seen.len() && stream.read_buf(seen).await? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        given += acceptor.read_tls(&mut &seen[given..])?;
        if let Some(hello) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
            return Ok(hello.into());
        }
    }
    Err(io::Error::other("the ClientHello is too long"))
}

async fn in_time<T>(deadline: Instant, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout_at(deadline, work).await.map_err(|_| io::Error::other("it took longer than `[limits] handshake`"))?
}

/// The start of a method and the space after it. The HTTP parser has the last word.
fn could_be_http(seen: &[u8]) -> bool {
    let letters = seen.iter().take_while(|byte| byte.is_ascii_alphabetic() || **byte == b'-').count();
    letters > 0 && seen.get(letters).is_none_or(|next| *next == b' ')
}
