//! The server's side of a login: TLS, the settings that the gateway depends on, and SCRAM.

use std::borrow::Cow;

use bytes::{Bytes, BytesMut};
use keyweir_broker::Lease;
use keyweir_config::{
    policy::Target,
    refusal::{Reason, Refusal},
};
use postgres_protocol::{authentication::sasl::SCRAM_SHA_256, message::frontend};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    opening::{CancelKey, Startup},
    peer::Peer,
    wire::{self, Fields, TLS_REQUEST},
};
use crate::{
    inspect::sql::settings::{self, Change, DEFAULT_READ_ONLY, NewValue, SESSION_USER, STANDARD_STRINGS},
    relay::path::credential_unavailable,
    text::label,
    upstream::{Checked, Upstream},
};

const AUTHENTICATED: u32 = 0;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;
/// What a server may send between the login and its first `ReadyForQuery`.
const MAX_GREETING_SIZE: usize = 64 << 10;

/// What the gateway takes for granted on a connection. The server reports each of these settings when it changes.
#[derive(Clone)]
pub(super) struct Terms {
    /// The role that the server has named at the login.
    pub role: String,
    pub is_read_only: bool,
}

/// A connection that is ready for its first statement.
pub(super) struct LoggedIn {
    pub server: Peer,
    /// The server's settings and notices, for the client.
    pub greeting: Vec<u8>,
    pub cancel_key: CancelKey,
    pub terms: Terms,
}

pub(super) struct LoginFailure {
    pub refusal: Box<Refusal>,
    /// The server's own error, where the client may see it.
    pub response: Option<Bytes>,
}

impl Terms {
    /// Checks the body of a `ParameterStatus`. A function can change a setting where the gateway cannot see it.
    pub fn check_report(&self, body: &[u8]) -> Result<(), Refusal> {
        let (name, value) = reported_setting(body);
        let is_kept = match settings::check(&name, NewValue::Text(&value)) {
            _ if name == SESSION_USER => value == self.role,
            Ok(change) => change == Change::Harmless || !self.is_read_only,
            Err(_) => false,
        };
        if is_kept {
            return Ok(());
        }
        let message = format!("the server reports a value of `{name}` that is not allowed, so the connection ends");
        Err(Reason::StatementNotAllowed.refuse(message).by_rule("settings"))
    }
}

impl From<Refusal> for LoginFailure {
    fn from(refusal: Refusal) -> Self {
        Self { refusal: Box::new(refusal), response: None }
    }
}

/// Connects, with verified TLS if the target has that. It leaves in `checked` only the address that answered.
pub(super) async fn connect(upstream: &Upstream, target: &Target, checked: &mut Checked) -> Result<Peer, Refusal> {
    let mut stream = upstream.dialler.connect(checked).await?;
    let peer = stream.get_ref().peer_addr().map(|peer| peer.ip().to_canonical());
    if let Some(address) = peer.ok().filter(|address| checked.addresses.contains(address)) {
        checked.addresses = vec![address];
    }
    if !target.tls {
        return Ok(Peer::new(Box::new(stream)));
    }
    let ask = async {
        stream.write_all(&TLS_REQUEST).await?;
        stream.read_u8().await
    };
    if upstream.dialler.in_time(&target.host, ask).await?.map_err(|_| closed())? != b'S' {
        let message = format!("{} does not offer TLS; on a trusted network, set `tls = \"off\"`", target.host);
        return Err(Reason::UpstreamTls.refuse(message));
    }
    Ok(Peer::new(Box::new(upstream.start_tls(&target.host, stream).await?)))
}

pub(super) async fn log_in(
    mut server: Peer,
    startup: &Startup,
    user: &str,
    is_read_only: bool,
    lease: &Lease,
) -> Result<LoggedIn, LoginFailure> {
    // Where a name stands twice, the server takes the later value. `RESET` goes back to these values too.
    let mut parameters: Vec<(&str, &str)> = startup.settings.iter().map(|(name, value)| (&**name, &**value)).collect();
    parameters.extend([("user", user), ("database", &*startup.database), (STANDARD_STRINGS, "on")]);
    parameters.extend(is_read_only.then_some((DEFAULT_READ_ONLY, "on")));
    let mut message = BytesMut::new();
    frontend::startup_message(parameters, &mut message).map_err(|_| wire::malformed("a setting has a zero byte"))?;
    server.send(&message).await.map_err(|_| closed())?;
    authenticate(&mut server, lease).await?;
    read_greeting(server, Terms { role: user.into(), is_read_only }).await
}

async fn authenticate(server: &mut Peer, lease: &Lease) -> Result<(), LoginFailure> {
    let offers_scram = |names: &[u8]| names.split(|byte| *byte == 0).any(|name| name == SCRAM_SHA_256.as_bytes());
    match authentication_request(server).await? {
        // The server trusts the gateway without a password.
        (AUTHENTICATED, _) => return Ok(()),
        (SASL, mechanisms) if offers_scram(&mechanisms) => {}
        _ => {
            let message = "the server asks for another login than SCRAM-SHA-256, so the password was not sent";
            return Err(Reason::UpstreamConnect.refuse(message).into());
        }
    }
    let (scram, first) = lease.start_scram().map_err(credential_unavailable)?;
    let length = (first.len() as u32).to_be_bytes();
    let first = wire::message(b'p', &[SCRAM_SHA_256.as_bytes(), b"\0", &length, &first]);
    server.send(&first).await.map_err(|_| closed())?;

    let challenge = expect(server, SASL_CONTINUE).await?;
    let untrusted = |error: keyweir_broker::Error| Reason::UpstreamConnect.refuse(error.0);
    let (scram, answer) = scram.answer(challenge.into()).await.map_err(untrusted)?;
    server.send(&wire::message(b'p', &[&answer])).await.map_err(|_| closed())?;

    scram.verify(&expect(server, SASL_FINAL).await?).map_err(untrusted)?;
    expect(server, AUTHENTICATED).await.map(drop)
}

async fn read_greeting(mut server: Peer, mut terms: Terms) -> Result<LoggedIn, LoginFailure> {
    let (mut greeting, mut cancel_key, mut reports_read_only) = (Vec::new(), CancelKey::default(), false);
    loop {
        let message = next_message(&mut server).await?;
        match Fields::of(&message)? {
            (b'Z', _) => break,
            (b'K', Fields(key)) => cancel_key = key[..].try_into().map_err(|_| unexpected())?,
            (b'S', Fields(body)) => {
                let (name, value) = reported_setting(&body);
                // Behind a pooler, the role may have another name than the login.
                if name == SESSION_USER {
                    terms.role = value.into();
                }
                terms.check_report(&body)?;
                reports_read_only |= name == DEFAULT_READ_ONLY;
                greeting.extend(message);
            }
            (b'N', _) => greeting.extend(message),
            _ => return Err(unexpected().into()),
        }
        if greeting.len() > MAX_GREETING_SIZE {
            return Err(unexpected().into());
        }
    }
    if terms.is_read_only && !reports_read_only {
        let message = "the server does not confirm that transactions are read-only, which needs PostgreSQL 14 or later";
        return Err(Reason::UpstreamConnect.refuse(message).into());
    }
    Ok(LoggedIn { server, greeting, cancel_key, terms })
}

/// The name and the value in the body of a `ParameterStatus`.
fn reported_setting(body: &[u8]) -> (Cow<'_, str>, Cow<'_, str>) {
    let mut texts = body.split(|byte| *byte == 0).map(String::from_utf8_lossy);
    (texts.next().unwrap_or_default(), texts.next().unwrap_or_default())
}

async fn expect(server: &mut Peer, wanted: u32) -> Result<Bytes, LoginFailure> {
    let (code, data) = authentication_request(server).await?;
    if code == wanted { Ok(data) } else { Err(unexpected().into()) }
}

async fn authentication_request(server: &mut Peer) -> Result<(u32, Bytes), LoginFailure> {
    let (b'R', mut fields) = Fields::of(&next_message(server).await?)? else { return Err(unexpected().into()) };
    Ok((fields.u32().map_err(|_| unexpected())?, fields.0))
}

/// The server's next message, unless that is an error.
async fn next_message(server: &mut Peer) -> Result<Bytes, LoginFailure> {
    let message = server.reader.login_message().await.map_err(|_| unexpected())?.ok_or_else(closed)?;
    let (b'E', Fields(body)) = Fields::of(&message)? else { return Ok(message) };
    let field = |kind| String::from_utf8_lossy(wire::error_field(&body, kind).unwrap_or_default());
    let (code, words) = (field(b'C'), field(b'M'));
    if code == "28P01" {
        return Err(Reason::CredentialUnavailable.refuse("the server does not accept the password").into());
    }
    // The server's words may quote a setting that the workload gave, so the record has them only for a refused user.
    let cause = if code == "28000" { label(&words) } else { label(&code) };
    let refusal = Reason::UpstreamConnect.refuse(format!("the server refused the login: {cause}"));
    Err(LoginFailure { refusal: Box::new(refusal), response: Some(message) })
}

pub(super) fn closed() -> Refusal {
    Reason::UpstreamConnect.refuse("the server closed the connection")
}

pub(super) fn unexpected() -> Refusal {
    Reason::UnreadableReply.refuse("the server sent something that PostgreSQL's protocol does not have there")
}
