//! Remedies for a refused request.
//!
//! One rule often hides the next, as `allow` hides `write`. So each change is tried on a copy of the provider, and the
//! request is judged again until it passes.

use http::{HeaderMap, Method};
use keyweir_config::{
    glob::Glob,
    host::HostPattern,
    path::Path,
    policy::{NARROW_RULE, Provider, Target},
    protocol::Protocol,
    refusal::{Reason, Refusal},
    schema::{Mode, StatementKind},
};

use super::{Change, Hints, Remedy, Situation, plan::Plan};
use crate::{
    inspect::{
        advice::narrow,
        protocol::{Notes, Question, Subject},
    },
    text::label,
};

/// No request is held back by more rules than this.
const MAX_CHANGES: usize = 6;
/// Refusals of a model request that no one entry of `keep_tools` is known to lift.
const NOT_KEPT_BY_NAME: [&str; 4] = ["forced_tool", "refuse_stripping", "server_tools", "searching_models"];

pub struct Refused<'a> {
    pub refusal: &'a Refusal,
    pub provider: Option<&'a Provider>,
    pub method: &'a Method,
    pub target: &'a Target,
    /// As it is recorded, without tokens.
    pub path: &'a str,
    pub subject: &'a Subject,
    pub hints: &'a Hints,
}

/// A request, and its provider with the changes so far.
struct Trial<'a> {
    plan: Plan<'a>,
    request: &'a Refused<'a>,
    target: Target,
    provider: Provider,
}

/// `None` where the refusal's own message says all that there is to say.
pub fn for_request(situation: Situation<'_>, request: &Refused<'_>) -> Option<Remedy> {
    let mut plan = Plan::new(situation);
    let (refusal, target) = (request.refusal, request.target);
    if refusal.rule.as_deref() == Some(NARROW_RULE) {
        // No change to the configuration gives back what a session's `narrow` has taken.
        return None;
    }
    let login_mode = Mode::of_login_method(request.method.as_str());
    if let Some(mode) = login_mode.filter(|_| refusal.reason == Reason::HostNotAllowed) {
        // Only the user knows the login, so the whole table cannot be given.
        plan.give_up(format!(
            "it needs a provider for {}:{} with mode = \"{}\"",
            target.host,
            target.port,
            mode.as_str()
        ));
        return Some(plan.finish());
    }
    let provider = match (request.provider, refusal.reason) {
        (None, Reason::HostNotAllowed) => {
            let registry = request.hints.registry().filter(|_| plan.closed_address(&target.host).is_none());
            let found = plan.use_known_provider(&target.host, target.port);
            let Some(provider) = found.or_else(|| plan.use_registry(registry?, target)) else {
                plan.open_host(target, request.method);
                return Some(plan.finish());
            };
            provider
        }
        (Some(provider), Reason::AddressNotAllowed) => {
            plan.open_address(provider.name.as_str(), refusal.address?);
            return Some(plan.finish());
        }
        (Some(provider), Reason::ForeignCredential) => return use_placeholder(plan, provider),
        (Some(provider), _) => Provider::clone(provider),
        (None, _) => return None,
    };
    let mut trial = Trial { plan, request, target: target.clone(), provider };
    if trial.plan.is_empty() {
        trial.lift(refusal, request.subject)?;
    }
    trial.until_it_passes();
    Some(trial.plan.finish())
}

/// `own_credentials` is never suggested: the credential may be the user's real key, or an attacker's.
fn use_placeholder(mut plan: Plan<'_>, provider: &Provider) -> Option<Remedy> {
    match provider.rules.env.first() {
        Some(variable) => plan.change(Change::SendPlaceholder(variable.0.clone())),
        None if provider.rules.always_inject => plan.change(Change::SendNoCredential),
        None => return None,
    }
    plan.note("if it sent a real key of yours, the workload can read that key: move it out of reach");
    Some(plan.finish())
}

impl Trial<'_> {
    fn until_it_passes(&mut self) {
        for _ in 0..MAX_CHANGES {
            let mut notes = Notes::default();
            let Err(refusal) = self.judge(&mut notes) else { return };
            if self.lift(&refusal, &notes.subject).is_none() {
                return self.plan.give_up(format!("no added rule would allow it: {}", refusal.message));
            }
        }
        self.plan.give_up("no short list of changes would allow it");
    }

    /// The checks that need only the request's head.
    fn judge(&self, notes: &mut Notes) -> Result<(), Refusal> {
        let Refused { method, path, hints, .. } = *self.request;
        let (provider, host, query) = (&self.provider, &self.target.host, hints.query());
        if provider.rules.mode.is_login() || (provider.rules.mode != Mode::Http && self.target.tls) {
            return Ok(());
        }
        let path = Path::parse(path).map_err(|why| Reason::BadPath.refuse(why))?;
        let shared = || Reason::BadHost.refuse(format!("`{}` would overlap another provider of {host}", provider.name));
        let profile = self.plan.profile.trial(host, Provider::clone(provider)).ok_or_else(shared)?;
        let permit = profile.decide(&self.target, method, &path)?;
        let protocol = provider.rules.protocol();
        let is_unread = permit.dialect().is_some_and(|dialect| dialect.socket(&path).is_none());
        if hints.wants_upgrade && (is_unread || protocol.is_some()) {
            return Err(Reason::WebsocketNotInspected.refuse("this WebSocket's messages cannot be inspected"));
        }
        if let Some(protocol) = protocol {
            let headers = &HeaderMap::new();
            Question { provider, protocol, method, host, path: &path, query, headers }.check_head(notes)?;
        }
        if let Some(dialect) = permit.dialect() {
            dialect.check_query(query.unwrap_or_default(), &provider.rules.keep_tools)?;
            if hints.is_upload() {
                return Err(Reason::UnreadableBody.refuse("its body is not JSON"));
            }
        }
        Ok(())
    }

    /// Makes the change that lifts this refusal, if there is one.
    fn lift(&mut self, refusal: &Refusal, subject: &Subject) -> Option<()> {
        let rules = &self.provider.rules;
        match (refusal.reason, refusal.rule.as_deref()) {
            (Reason::HostNotAllowed, None) if rules.has_credential() && !self.target.tls && self.target.port == 80 => {
                (self.target.tls, self.target.port) = (true, 443);
                self.plan.change(Change::UseHttps(self.target.host.to_string()));
                Some(())
            }
            (Reason::EndpointNotAllowed | Reason::BadPath, None) => self.allow_endpoint(),
            (Reason::EndpointNotAllowed, Some("dialect")) => {
                self.plan.note("`push` cannot hold what it changes");
                self.allow_endpoint()
            }
            (Reason::UnreadableBody, None) if self.request.hints.is_upload() && self.provider.dialect.is_some() => {
                let items = self.endpoint_rules()?;
                let inherited = rules.opaque.iter().map(ToString::to_string).collect();
                self.provider.rules.opaque.extend(items.iter().filter_map(|rule| rule.parse().ok()));
                self.plan.note("its body then passes unread, with no tool stripped and no model checked");
                self.add("opaque", inherited, &items)
            }
            (Reason::RepositoryNotAllowed, Some(key @ ("read" | "write"))) => {
                self.allow_repository(key, subject.repository.as_ref()?)
            }
            (Reason::StatementNotAllowed, None | Some("statements")) => {
                let listed = rules.statements.as_ref()?;
                let kinds = subject.statements.iter().filter_map(|word| word.parse::<StatementKind>().ok());
                let missing: Vec<_> =
                    kinds.filter(|kind| !listed.contains(kind)).map(|kind| kind.to_string()).collect();
                if listed.iter().all(|kind| *kind == StatementKind::Select) {
                    self.plan.note("its transactions are then no longer read-only");
                }
                self.add_names("statements", &[], &missing)
            }
            (Reason::StatementNotAllowed, Some("databases")) => {
                let name =
                    self.request.path.strip_prefix('/').filter(|name| !name.is_empty() && !name.contains('%'))?;
                self.add_names("databases", &[], &[name.into()])
            }
            (Reason::RefNotAllowed, Some("push")) => {
                self.provider.rules.push.extend(subject.refs.iter().filter_map(|name| name.parse().ok()));
                self.add_names("push", &[], &subject.refs)
            }
            (Reason::PackageNotAllowed, Some("packages")) => {
                let (package, inherited) = (subject.package.clone()?, rules.packages.clone()?);
                self.provider.rules.packages.as_mut()?.push(Glob::new(&package));
                self.add_names("packages", &inherited, &[package])
            }
            (Reason::EndpointNotAllowed, Some("mutations")) => {
                self.plan.note("`write` and `push` do not hold a mutation, so it may change any repository");
                self.add_names("mutations", &rules.mutations.clone(), &subject.mutations)
            }
            (Reason::CommandNotAllowed, None | Some("commands")) => {
                self.add_names("commands", &[], &[subject.command.clone()?])
            }
            (Reason::CommandNotAllowed, Some(key @ ("local_forwards" | "remote_forwards"))) => {
                let place = subject.command.clone().filter(|place| place.parse::<HostPattern>().is_ok())?;
                self.plan.note("its connections are then relayed unread");
                self.add_names(key, &[], &[place])
            }
            (Reason::ToolNotAllowed, Some("tools")) => self.add_names("tools", &[], &[subject.tool.clone()?]),
            (Reason::ServerTool | Reason::RemoteContent, Some(rule)) if !NOT_KEPT_BY_NAME.contains(&rule) => {
                self.plan.note("the provider can then reach outside for the workload");
                self.add_names("keep_tools", &rules.keep_tools.clone(), &[rule.into()])
            }
            _ => None,
        }
    }

    fn allow_endpoint(&mut self) -> Option<()> {
        // The rules allow a request that was refused only because they changed while it waited.
        self.judge(&mut Notes::default()).err()?;
        let items = self.endpoint_rules()?;
        let rules = &mut self.provider.rules;
        if items.iter().all(|item| rules.allow.iter().any(|rule| rule.as_str() == item)) {
            return None;
        }
        rules.allow.extend(items.iter().filter_map(|rule| rule.parse().ok()));
        if rules.protocol().is_some_and(Protocol::is_registry)
            && matches!(*self.request.method, Method::PUT | Method::DELETE)
        {
            self.plan.note("it may publish or change a package");
        }
        if rules.has_credential() && !matches!(*self.request.method, Method::GET | Method::HEAD) {
            self.plan.note("it is then sent with your credential");
            if !rules.push.is_empty() {
                self.plan.note("`push` does not limit it, so it may change any branch");
            }
        }
        self.add("extra_allow", Vec::new(), &items)
    }

    fn allow_repository(&mut self, key: &str, repository: &String) -> Option<()> {
        self.add_names(key, &[], std::slice::from_ref(repository))?;
        let rules = &mut self.provider.rules;
        let list = if key == "read" { rules.read.as_mut()? } else { &mut rules.write };
        list.push(repository.parse().ok()?);
        // git names its refs only in the next request, and with no `push` each of them would be refused.
        if rules.push.is_empty() && self.request.hints.query() == Some("service=git-receive-pack") {
            self.plan.note("that opens every branch, the default one too; name fewer if you can");
            self.add("push", Vec::new(), &["refs/heads/**".into()])?;
        }
        Some(())
    }

    /// Short enough to paste. A rule names its host where the provider's `hosts` does not.
    fn endpoint_rules(&self) -> Option<Vec<String>> {
        let Refused { method, path, .. } = *self.request;
        let paths = narrow::paths(method.as_str(), path).filter(|_| label(path) == path)?;
        let is_listed =
            self.provider.rules.hosts.iter().any(|host| host.matches_at(&self.target.host, self.target.port));
        let host = if is_listed { String::new() } else { self.target.authority() };
        Some(paths.iter().map(|path| format!("{method} {host}{path}")).collect())
    }

    /// A workload's `*` would widen the rule that the user pastes, and a name that was cut short would not match.
    fn add_names(&mut self, key: &str, inherited: &[Glob], names: &[String]) -> Option<()> {
        let is_exact = |name: &String| !name.contains(['*', '[']) && label(&format!("{name}.")).len() > name.len();
        if names.is_empty() || !names.iter().all(is_exact) {
            return None;
        }
        self.add(key, inherited.iter().map(ToString::to_string).collect(), names)
    }

    fn add(&mut self, key: &str, inherited: Vec<String>, items: &[String]) -> Option<()> {
        self.plan.add_to_list(&["providers", self.provider.name.as_str(), key], inherited, items.into());
        Some(())
    }
}
