//! A request's line and headers: which host they mean, and what of them goes on.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use http::{
    HeaderMap, HeaderValue, Method,
    header::{ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
};
use keyweir_config::{
    host::{Authority, Host},
    localhost::is_localhost,
    policy::Target,
    refusal::{Reason, Refusal},
};

use crate::{
    inspect::{
        decode::READABLE,
        headers::{is_among, remove_headers, tokens},
    },
    upstream::Pool,
};

/// These describe one connection, or ask a server to take the request for another host or path.
#[rustfmt::skip]
const NOT_FORWARDED: [&str; 17] = [
    "connection", "keep-alive", "proxy-connection", "proxy-authorization", "proxy-authenticate", "transfer-encoding",
    "upgrade", "http2-settings", "te", "host", "alt-svc", "x-forwarded-host", "x-host", "x-original-url",
    "x-rewrite-url", "x-forwarded-server", "forwarded",
];
/// Logins whose steps must all use one connection, which then stays logged in.
const CONNECTION_LOGINS: [&str; 4] = ["negotiate", "ntlm", "kerberos", "nego2"];
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];
/// The longest name with a port. Only zeros before the port could make a host longer.
const MAX_REMEMBERED_HOST: usize = 260;

/// What the connection under a request says of its destination.
#[derive(Debug, Default)]
pub struct ClientConnection {
    pub tls: bool,
    /// `None` where each request names its own URL, as on the explicit proxy.
    pub port: Option<u16>,
    /// The tunnel's target and the TLS server name: a request must agree with each.
    pub names: Vec<Host>,
    /// The name that was looked up, which a resolver may have lengthened with a search domain.
    pub looked_up: Option<Host>,
    /// On a port of `localhost` that providers name: the hosts by which they do.
    pub local_hosts: Vec<Host>,
    /// Set once the client has begun one of the [`CONNECTION_LOGINS`] on this connection.
    pub login_pool: OnceLock<Arc<Pool>>,
    /// How the first request wrote its host, and what that meant.
    pub first_target: OnceLock<(Box<[u8]>, Target)>,
}

/// The one host that every name in the request and its connection agrees on.
pub fn target(connection: &ClientConnection, head: &Parts) -> Result<Target, Refusal> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let written = match (head.uri.authority(), hosts.next(), hosts.next()) {
        (Some(authority), None, _) if connection.port.is_some() => authority.as_str().as_bytes(),
        (None, Some(host), None) if connection.port.is_some() => host.as_bytes(),
        _ => return compare_names(connection, head),
    };
    // Nearly every request on a connection writes its host as the first one did.
    match connection.first_target.get() {
        Some((first, target)) if **first == *written => Ok(target.clone()),
        None if written.len() <= MAX_REMEMBERED_HOST => {
            let target = compare_names(connection, head)?;
            // Over HTTP/2, another request may have been quicker.
            let _ = connection.first_target.set((written.into(), target.clone()));
            Ok(target)
        }
        _ => compare_names(connection, head),
    }
}

fn compare_names(connection: &ClientConnection, head: &Parts) -> Result<Target, Refusal> {
    let bad = |why: &str| Reason::BadHost.refuse(format!("the request's host is malformed: {why}"));
    let of_headers = head.headers.get_all(HOST).iter().map(|value| value.to_str().unwrap_or("?"));
    let written = head.uri.authority().map(|authority| authority.as_str()).into_iter().chain(of_headers);
    let written: Vec<Authority> = written.map(str::parse).collect::<Result<_, String>>().map_err(|why| bad(&why))?;
    let host = written.first().map(|first| &first.host).or(connection.names.first()).or(connection.looked_up.as_ref());
    let host = host.or(connection.local_hosts.first()).ok_or_else(|| bad("there is none"))?;
    let (tls, port) = match (connection.port, head.uri.scheme_str()) {
        (Some(port), _) => (connection.tls, port),
        (None, Some("https")) => (true, head.uri.port_u16().unwrap_or(443)),
        (None, Some("http")) => (false, head.uri.port_u16().unwrap_or(80)),
        (None, _) => return Err(bad("a proxy takes CONNECT, or a whole http:// or https:// URL")),
    };
    let is_lengthened = |name: &Host| name.bare().starts_with(&format!("{host}."));
    let looked_up = connection.looked_up.iter().filter(|name| *name != host && !is_lengthened(name));
    let mut names = written.iter().map(|authority| &authority.host).chain(&connection.names).chain(looked_up);
    if let Some(other) = names.find(|name| *name != host) {
        return Err(
            Reason::HostMismatch.refuse(format!("the request is for {host}, and its connection or URL for {other}"))
        );
    }
    if let Some(other) = written.iter().filter_map(|authority| authority.port).find(|written| *written != port) {
        return Err(
            Reason::HostMismatch.refuse(format!("the request is for port {other}, and its connection for {port}"))
        );
    }
    Ok(Target { tls, host: as_rules_spell_it(host, &connection.local_hosts).clone(), port })
}

/// Clients say `localhost`, `127.0.0.1`, `[::1]` or `0.0.0.0` for one server, and its rules must hold for each.
fn as_rules_spell_it<'a>(host: &'a Host, local_hosts: &'a [Host]) -> &'a Host {
    let is_local = is_localhost(host) || matches!(host, Host::Address(address) if address.is_unspecified());
    local_hosts.first().filter(|_| is_local && !local_hosts.contains(host)).unwrap_or(host)
}

/// The methods that a server might carry out in place of the request's own.
pub fn overriding_methods(head: &Parts) -> impl Iterator<Item = Result<Method, Refusal>> {
    let of_headers = head.headers.iter().filter(|(name, _)| is_among(&METHOD_OVERRIDES, name));
    let pairs = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let of_query = pairs
        .filter(|(name, _)| matches!(&**name, "_method" | "$httpMethod"))
        .map(|(_, value)| value.as_bytes().to_vec());
    of_headers.map(|(_, value)| value.as_bytes().to_vec()).chain(of_query).map(|method| {
        Method::from_bytes(&method.to_ascii_uppercase())
            .map_err(|_| Reason::EndpointNotAllowed.refuse("the request overrides its method with no method"))
    })
}

/// The body is framed anew, so any other transfer coding would reach the origin undeclared.
pub fn check_framing(head: &Parts) -> Result<(), Refusal> {
    let mut codings = tokens(&head.headers, &TRANSFER_ENCODING);
    if codings.next().is_some_and(|first| !first.eq_ignore_ascii_case("chunked")) || codings.next().is_some() {
        return Err(Reason::UnreadableBody.refuse("the body has a transfer coding other than one `chunked`"));
    }
    Ok(())
}

pub fn is_websocket(head: &Parts) -> bool {
    head.method == Method::GET && tokens(&head.headers, &UPGRADE).any(|token| token.eq_ignore_ascii_case("websocket"))
}

/// For requests and replies alike.
pub fn remove_hop_headers(headers: &mut HeaderMap) {
    let wants_trailers = tokens(headers, &TE).any(|token| token.eq_ignore_ascii_case("trailers"));
    // `keep-alive` goes anyway, and is all that most messages name.
    let mut named = BTreeSet::new();
    for token in tokens(headers, &CONNECTION).filter(|token| !token.eq_ignore_ascii_case("keep-alive")) {
        named.insert(token.to_ascii_lowercase());
    }
    // `Connection` must not be able to remove what says how to read the body.
    let is_named = |name: &str| named.contains(name) && !name.starts_with("content-");
    remove_headers(headers, |name| is_among(&NOT_FORWARDED, name) || is_named(name.as_str()));
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
}

pub fn ask_for_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// A reply that must be scrubbed or metered has to come in an encoding that the gateway reads.
///
/// A model's reply is asked for in gzip where the client takes that. It may stream for minutes, and the decoders of the
/// other encodings would hold megabytes all that time.
pub fn accept_readable_encodings(headers: &mut HeaderMap, is_to_model: bool) {
    let takes_gzip = || tokens(headers, &ACCEPT_ENCODING).any(|token| token == "gzip");
    let wanted: &[&str] = if is_to_model && takes_gzip() { &["gzip", "deflate", "identity"] } else { &READABLE };
    let is_wanted = |token: &&str| wanted.contains(&token.split(';').next().unwrap_or_default().trim());
    if !tokens(headers, &ACCEPT_ENCODING).all(|token| is_wanted(&token)) {
        let kept: Vec<&str> = tokens(headers, &ACCEPT_ENCODING).filter(is_wanted).collect();
        let value = HeaderValue::from_str(&kept.join(", ")).ok().filter(|value| !value.is_empty());
        headers.insert(ACCEPT_ENCODING, value.unwrap_or(HeaderValue::from_static("identity")));
    }
}

/// HTTP/2 clients split their cookies, and HTTP/1.1 takes one line.
pub fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}

impl ClientConnection {
    /// For a request that the gateway makes or imagines itself.
    pub fn to(target: &Target) -> Self {
        Self { tls: target.tls, port: Some(target.port), ..Self::default() }
    }

    /// The connections to origins that serve this client connection alone, if its logins need that.
    pub(super) fn pool_for_login(&self, headers: &HeaderMap) -> Option<Arc<Pool>> {
        let logs_in = headers.get_all(AUTHORIZATION).iter().any(|value| {
            let scheme = value.as_bytes().split(|byte| *byte == b' ').next().unwrap_or_default();
            CONNECTION_LOGINS.iter().any(|known| known.as_bytes().eq_ignore_ascii_case(scheme))
        });
        if logs_in { Some(self.login_pool.get_or_init(Arc::default).clone()) } else { self.login_pool.get().cloned() }
    }

    /// For the record of a request whose own host cannot be used.
    pub(super) fn target(&self) -> Option<Target> {
        Some(Target { tls: self.tls, host: self.names.first().or(self.looked_up.as_ref())?.clone(), port: self.port? })
    }
}

#[cfg(test)]
mod tests {
    use http::Request;

    use super::*;

    #[test]
    fn a_later_request_cannot_borrow_the_first_ones_host() {
        let names = vec!["site.test".parse().unwrap()];
        let connection = ClientConnection { tls: true, port: Some(443), names, ..ClientConnection::default() };
        let verdict = |uri: &str, hosts: &[&str]| {
            let request = hosts.iter().fold(Request::get(uri), |request, host| request.header(HOST, *host));
            let head = request.body(()).unwrap().into_parts().0;
            target(&connection, &head).map(|target| target.to_string()).map_err(|refusal| refusal.reason)
        };
        for host in ["site.test", "site.test", "SITE.test:443"] {
            assert_eq!(verdict("/", &[host]), Ok("https://site.test".into()));
        }
        assert_eq!(verdict("/", &["other.test"]), Err(Reason::HostMismatch));
        assert_eq!(verdict("/", &["site.test:8443"]), Err(Reason::HostMismatch));
        assert_eq!(verdict("/", &["site.test", "other.test"]), Err(Reason::HostMismatch));
        assert_eq!(verdict("https://other.test/", &["site.test"]), Err(Reason::HostMismatch));
        assert_eq!(verdict("https://site.test/", &["other.test"]), Err(Reason::HostMismatch));
    }
}
