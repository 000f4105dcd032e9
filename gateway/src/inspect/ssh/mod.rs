//! What a workload may ask of an SSH server, and which servers the gateway trusts.

mod git;
pub mod known_hosts;

use std::net::IpAddr;

use keyweir_config::{
    command::{Command, MAX_COMMAND_BYTES},
    host::{Host, HostPattern},
    policy::Provider,
    protocol::Protocol,
    refusal::{Reason, Refusal},
};

use super::protocol::Notes;
use crate::text::label;

/// One thing that an SSH client asks for.
#[derive(Clone, Debug)]
pub enum Request {
    Command(Vec<u8>),
    Shell,
    Subsystem(String),
    /// A connection from the server to this place, as for `ssh -L`.
    LocalForward(Place),
    /// That the server listens at this place, as for `ssh -R`, or a connection that has come in there.
    RemoteForward(Place),
    /// A kind of forwarding that no rule can allow, such as "X11".
    OtherForward(&'static str),
}

/// A host and a port as the client has written them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub host: String,
    pub port: u32,
}

/// What the rules say of a request that may go.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// Whether it starts a push, whose refs are still to be checked.
    pub is_push: bool,
    /// What a person must approve first.
    pub scope_to_approve: Option<String>,
    /// Whether only `--warn` lets it through.
    pub is_unlisted: bool,
}

impl Request {
    /// What stands for it in records and in `ask` rules, where an HTTP request has its path.
    pub fn path(&self) -> &'static str {
        match self {
            Self::Command(_) => "/",
            Self::Shell => "/shell",
            Self::Subsystem(_) => "/subsystem",
            Self::LocalForward(_) => "/local-forward",
            Self::RemoteForward(_) => "/remote-forward",
            Self::OtherForward(_) => "/other-forward",
        }
    }

    /// The command, the subsystem's name or the forward's place.
    pub fn text(&self) -> String {
        match self {
            Self::Command(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            Self::Shell => String::new(),
            Self::Subsystem(name) => name.clone(),
            Self::LocalForward(Place { host, port }) | Self::RemoteForward(Place { host, port }) => {
                if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
            }
            Self::OtherForward(kind) => (*kind).into(),
        }
    }
}

impl Place {
    fn is_in(&self, listed: &[HostPattern]) -> bool {
        let host = self.host.parse::<IpAddr>().map(Host::from).or_else(|_| self.host.parse());
        let (Ok(host), Ok(port)) = (host, u16::try_from(self.port)) else { return false };
        // The server reads the client's own spelling, which must not mean another host to it.
        host.bare().eq_ignore_ascii_case(&self.host) && listed.iter().any(|pattern| pattern.matches_at(&host, port))
    }
}

/// Puts a request to the provider's rules, and to the session's `narrow`. `warn` is the session's `--warn`.
pub fn check(provider: &Provider, request: &Request, warn: bool, notes: &mut Notes) -> Result<Verdict, Refusal> {
    notes.subject.command = Some(request.text()).filter(|text| !text.is_empty());
    provider.check_layers(|layer| match request {
        Request::Command(bytes) => check_command(layer, bytes, warn, notes),
        _ => check_other(layer, request).map(|()| Verdict::default()),
    })
}

/// Refuses a terminal where no shell is allowed. In one, a pager or an editor would offer a shell.
pub fn check_terminal(provider: &Provider) -> Result<(), Refusal> {
    if allows_any_command(provider) {
        return Ok(());
    }
    let message = format!("`{}` gives a command no terminal; run it without `ssh -t`", provider.name);
    Err(Reason::CommandNotAllowed.refuse(message).by_rule("terminal"))
}

fn allows_any_command(provider: &Provider) -> bool {
    provider.rules.shell && provider.rules.narrowed_commands.is_none()
}

fn check_command(provider: &Provider, bytes: &[u8], warn: bool, notes: &mut Notes) -> Result<Verdict, Refusal> {
    let (name, rules) = (&provider.name, &provider.rules);
    if bytes.len() > MAX_COMMAND_BYTES {
        return Err(Reason::TooLarge.refuse("a command is at most 64 KiB"));
    }
    if allows_any_command(provider) {
        return Ok(Verdict::default());
    }
    let command = str::from_utf8(bytes).map_err(|_| "it is not UTF-8".into()).and_then(Command::parse);
    let command = command.map_err(|why| refuse("shell", format!("the command is not plain words: {why}")))?;
    let asking = rules.ask_commands.iter().find(|pattern| pattern.may_match(&command));
    let scope_to_approve = asking.map(|pattern| format!("the command \"{pattern}\" of `{name}`"));

    let has_git = rules.protocol() == Some(Protocol::Git);
    if has_git && let Some(service) = git::check(provider, &command, notes)? {
        return Ok(Verdict { is_push: service == git::Service::Push, scope_to_approve, is_unlisted: false });
    }
    let not_listed = || refuse("commands", format!("this command is not in the `commands` list of `{name}`"));
    if rules.narrowed_commands.as_ref().is_some_and(|only| !only.iter().any(|pattern| pattern.matches(&command))) {
        return Err(not_listed());
    }
    let mut patterns = rules.commands.iter().chain(&rules.ask_commands);
    let is_unlisted = !rules.shell && !patterns.any(|pattern| pattern.matches(&command));
    // Beside the dialect, an unlisted command could be a push by another name.
    if is_unlisted && (!warn || has_git) {
        return Err(not_listed());
    }
    Ok(Verdict { scope_to_approve, is_unlisted, ..Verdict::default() })
}

fn check_other(provider: &Provider, request: &Request) -> Result<(), Refusal> {
    let (name, rules, text) = (&provider.name, &provider.rules, request.text());
    let (key, is_listed) = match request {
        Request::Command(_) | Request::Shell => ("shell", rules.shell),
        Request::Subsystem(subsystem) => ("subsystems", rules.subsystems.contains(subsystem)),
        Request::LocalForward(place) => ("local_forwards", place.is_in(&rules.local_forwards)),
        Request::RemoteForward(place) => ("remote_forwards", place.is_in(&rules.remote_forwards)),
        Request::OtherForward(kind) => return Err(refuse("ssh", format!("{kind} forwarding is never passed on"))),
    };
    if rules.narrowed_commands.is_some() {
        return Err(refuse("commands", format!("`{name}` takes only the listed commands")));
    }
    match request {
        _ if is_listed => Ok(()),
        Request::Shell => Err(refuse(key, format!("`{name}` opens no shell; give ssh a command to run"))),
        _ => Err(refuse(key, format!("{} is not in the `{key}` list of `{name}`", label(&text)))),
    }
}

fn refuse(rule: &str, message: String) -> Refusal {
    Reason::CommandNotAllowed.refuse(message).by_rule(rule)
}
