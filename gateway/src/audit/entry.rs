//! A record as it is read back, with the fields of every event.

use std::borrow::Cow;

use serde::Deserialize;

use super::record::Usage;

/// Text that a record lacks is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Entry<'a> {
    pub seq: u64,
    pub time: &'a str,
    pub event: &'a str,
    pub gateway: &'a str,
    pub session: &'a str,
    pub id: &'a str,
    pub decision: &'a str,
    pub outcome: &'a str,
    pub reason: Option<&'a str>,
    pub provider: Option<&'a str>,
    pub profile: Option<&'a str>,
    pub protocol: &'a str,
    pub forward: &'a str,
    pub by: &'a str,
    pub address: Option<&'a str>,
    pub source: &'a str,
    pub port: Option<u16>,
    pub tls: bool,
    pub status: Option<u16>,
    pub exit_status: Option<u32>,
    pub count: Option<u64>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub duration_ms: u64,
    pub usage: Option<Usage>,
    pub stripped: Vec<String>,
    pub refs: Vec<String>,
    pub mutations: Vec<String>,
    pub statements: Vec<String>,
    pub tables: Vec<String>,
    pub host: Option<String>,
    pub rule: Option<String>,
    #[serde(borrow)]
    pub method: Cow<'a, str>,
    #[serde(borrow)]
    pub path: Cow<'a, str>,
    #[serde(borrow)]
    pub detail: Cow<'a, str>,
    #[serde(borrow)]
    pub remedy: Cow<'a, str>,
    #[serde(borrow)]
    pub model: Cow<'a, str>,
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub url: Cow<'a, str>,
    #[serde(borrow)]
    pub scope: Cow<'a, str>,
    #[serde(borrow)]
    pub repository: Cow<'a, str>,
    #[serde(borrow)]
    pub package: Cow<'a, str>,
    #[serde(borrow)]
    pub tool: Cow<'a, str>,
    #[serde(borrow)]
    pub command: Cow<'a, str>,
    /// Null for a failed login.
    pub actor: Option<String>,
    pub credential: Option<String>,
    pub cost: Option<f64>,
}

impl<'a> Entry<'a> {
    /// `None` for a damaged line, which `audit verify` reports.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        serde_json::from_str(simdutf8::basic::from_utf8(line).ok()?).ok()
    }

    /// The name or address that it was about.
    pub fn host(&self) -> &str {
        self.host.as_deref().or(self.address).unwrap_or(&self.name)
    }

    /// For a refused endpoint: its rule, unless that is the name of one of the gateway's own checks.
    pub fn deny_rule(&self) -> Option<&str> {
        self.rule.as_deref().filter(|rule| rule.contains(' '))
    }

    /// As in a rule's `hosts`: with the port, unless that is the scheme's own.
    pub fn authority(&self) -> String {
        let host = self.host();
        let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host.into() };
        match (self.event, self.tls, self.port) {
            ("request", true, Some(443)) | ("request", false, Some(80)) | (.., None | Some(0)) => host,
            (.., Some(port)) => format!("{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::audit::record::*;

    /// These are the events that write a missing value as null.
    #[test]
    fn a_record_with_every_null_that_it_can_have_is_read() {
        let request = Request {
            id: "1",
            decision: Decision::Allow,
            reason: None,
            provider: None,
            rule: None,
            method: "GET",
            host: "",
            port: 0,
            tls: false,
            path: "/",
            credential: None,
            stripped: &[],
            subject: Subject::default(),
            detail: None,
            remedy: None,
            socket: None,
            captured_until: None,
        };
        let decision = Decision::Deny;
        let packet =
            Packet { decision, protocol: "udp", address: None, port: None, count: 1, reason: None, source: None };
        let (connection, access) = (Connection::default(), Access::new(AccessOutcome::LoginFailed, None));
        for event in [Event::from(&request), (&packet).into(), (&connection).into(), (&access).into()] {
            let line = serde_json::to_string(&event).unwrap();
            assert!(line.contains("null") && Entry::parse(line.as_bytes()).is_some(), "{line}");
        }
        assert!(Entry::parse(br#"{"event":"response","status":null}"#).is_some());
    }
}
