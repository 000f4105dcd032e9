//! The decision: which provider a destination belongs to, and whether its rules allow a request.

mod approval;
mod downloads;
mod login;
mod narrowing;
mod sharing;

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    fmt,
    sync::Arc,
};

use http::Method;

pub use self::{
    approval::{ApprovedPermit, PendingPermit},
    narrowing::NARROW_RULE,
};
use crate::{
    dialect::Dialect,
    endpoint::Endpoint,
    host::{Host, HostPattern},
    path::Path,
    refusal::{Reason, Refusal},
    schema::{Mode, ProfileRules, ProviderRules, UnknownHosts},
    values::{Name, Url},
};

/// The `rule` in the record of a request that follows a link which a provider handed out.
pub const LINK_RULE: &str = "download_hosts";

#[derive(Clone, Debug)]
pub struct Provider {
    pub name: Name,
    pub rules: ProviderRules,
    pub dialect: Option<Arc<Dialect>>,
    /// For a session's narrowed form of a provider: the provider itself, whose rules hold as well.
    wider: Option<Arc<Provider>>,
}

/// A set of providers, indexed by host.
#[derive(Debug)]
pub struct Profile {
    pub name: Option<Name>,
    pub providers: Vec<Arc<Provider>>,
    pub rules: ProfileRules,
    exact: HashMap<Host, Vec<Claim>>,
    below: HashMap<Arc<str>, Vec<Claim>>,
    ports: HashSet<u16>,
}

/// Where a request is going.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub tls: bool,
    pub host: Host,
    pub port: u16,
}

/// Proof that the rules allow a request. Only [`Profile::decide`] makes one, and the broker releases no secret
/// without one.
#[derive(Clone, Debug)]
pub struct Permit {
    provider: Arc<Provider>,
    /// The other providers that share the host.
    neighbours: Vec<Arc<Provider>>,
    /// `None` for a link, and for a request that no rule allows and that goes only by `--warn` or an approval.
    rule: Option<usize>,
    /// What a person must approve before the request may go.
    approval_scope: Option<String>,
    target: Target,
    own_credentials: bool,
    opaque: bool,
    basis: Basis,
}

/// What a permit was given for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Basis {
    Rules,
    Link,
    /// The refresh of a placeholder login.
    Refresh,
    /// A statement or a command, on a connection that the gateway logs in for.
    Login,
}

#[derive(Debug)]
struct Claim {
    port: u16,
    provider: Arc<Provider>,
    /// False for a host that only a rule names: the rules without a host do not apply there.
    listed: bool,
}

impl Provider {
    pub(crate) fn new(name: Name, rules: ProviderRules, dialect: Option<Arc<Dialect>>) -> Self {
        Self { name, rules, dialect, wider: None }
    }

    /// A copy for following a link: it has the networks and the rate limit, and no credential or other rule.
    fn bare(&self) -> Arc<Self> {
        let rules = ProviderRules {
            allow_networks: self.rules.allow_networks.clone(),
            rate_limit: self.rules.rate_limit,
            ..ProviderRules::default()
        };
        Arc::new(Self::new(self.name.clone(), rules, None))
    }

    /// Whether replies are scrubbed, metered or filtered.
    pub fn reads_replies(&self) -> bool {
        let rules = &self.rules;
        self.dialect.is_some() || rules.has_credential() || rules.min_age.is_some() || !rules.tools.is_empty()
    }

    /// Whether `hosts` names the target.
    pub fn lists(&self, target: &Target) -> bool {
        self.rules.hosts.iter().any(|pattern| is_https_host(pattern, target))
    }

    pub fn has_download_host(&self, target: &Target) -> bool {
        self.rules.download_hosts.iter().any(|pattern| is_https_host(pattern, target))
    }

    /// Whether this is the refresh of a placeholder login, which never leaves the gateway.
    pub fn answers_refresh(&self, target: &Target, method: &Method, path: &Path<'_>) -> bool {
        let is_it = |url: &Url| Target::from(url) == *target && url.uri.path() == path.as_str();
        method == Method::POST && self.answered_token_url().is_some_and(is_it)
    }

    /// The token endpoint whose calls the gateway answers itself, where the workload has a placeholder login.
    fn answered_token_url(&self) -> Option<&Url> {
        self.rules.oauth.as_ref().filter(|oauth| oauth.login_format.is_some())?.token_url.as_ref()
    }

    /// Each host that this provider claims, and whether `hosts` lists it.
    pub fn hosts(&self) -> impl Iterator<Item = (HostPattern, bool)> {
        let of_rules = self.rules.allow.iter().filter_map(|rule| rule.host.clone());
        let token = self.answered_token_url();
        let token = token.map(|url| HostPattern { host: url.host.clone(), below: false, port: Some(url.port) });
        let listed = self.rules.hosts.iter().map(|host| (host.clone(), true));
        listed.chain(of_rules.chain(token).map(|host| (host, false)))
    }
}

impl Claim {
    /// The first of `rules` that permits this request on the claimed host.
    fn permitting(
        &self,
        rules: &[Endpoint],
        target: &Target,
        method: &Method,
        segments: &[Cow<'_, [u8]>],
    ) -> Option<usize> {
        rules.iter().position(|rule| is_on_host(rule, target, self.listed) && rule.permits(method, segments))
    }
}

impl Profile {
    /// Fails with a provider's name if it names another's host, and the two cannot share it.
    pub(crate) fn new(
        name: Option<Name>,
        providers: Vec<Arc<Provider>>,
        rules: ProfileRules,
    ) -> Result<Self, (Name, String)> {
        let (mut exact, mut below) = (HashMap::<_, Vec<Claim>>::new(), HashMap::<_, Vec<Claim>>::new());
        for provider in &providers {
            for (pattern, listed) in provider.hosts() {
                if providers.iter().any(|other| sharing::takes_region(other, provider, &pattern)) {
                    continue;
                }
                if !listed && sharing::gives_up(provider, &pattern, &providers) {
                    continue;
                }
                let claims = match &pattern.host {
                    Host::Name(name) if pattern.below => below.entry(name.clone()).or_default(),
                    host => exact.entry(host.clone()).or_default(),
                };
                // Port 80 is claimed also where it is refused, so that a wider provider does not serve it instead.
                for port in pattern.port.map_or(vec![443, 80], |port| vec![port]) {
                    let claim = Claim { port, provider: provider.clone(), listed };
                    let earlier = || claims.iter().filter(|earlier| earlier.port == port);
                    if earlier().any(|earlier| earlier.provider.name == provider.name) {
                        continue;
                    }
                    for earlier in earlier() {
                        sharing::check(&pattern, earlier, &claim).map_err(|why| (provider.name.clone(), why))?;
                    }
                    claims.push(claim);
                }
            }
        }
        let ports = exact.values().chain(below.values()).flatten().map(|claim| claim.port).collect();
        Ok(Self { name, providers, rules, exact, below, ports })
    }

    /// The most specific provider that names this host and port. If several share it, they have one mode, and this is
    /// the first; [`Self::provider_for`] tells them apart.
    pub fn provider(&self, host: &Host, port: u16) -> Option<&Arc<Provider>> {
        self.providers_of(host, port).next()
    }

    /// All the providers that share this host and port.
    pub fn providers_of(&self, host: &Host, port: u16) -> impl Iterator<Item = &Arc<Provider>> {
        self.claims(host, port).map(|claim| &claim.provider)
    }

    /// The provider that answers for a request: the one whose rule refuses or allows it. Where no rule does, it is
    /// the one that `is_meant` picks, or else the strictest.
    pub fn provider_for(
        &self,
        target: &Target,
        method: &Method,
        path: &Path<'_>,
        is_meant: impl Fn(&Provider) -> bool,
    ) -> Option<&Arc<Provider>> {
        self.claim_for(target, method, path, is_meant).map(|claim| &claim.provider)
    }

    pub fn uses_port(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    pub fn decide(&self, target: &Target, method: &Method, path: &Path<'_>) -> Result<Permit, Refusal> {
        let Some(claim @ Claim { provider, listed, .. }) = self.claim_for(target, method, path, |_| false) else {
            return Err(Reason::HostNotAllowed.refuse(format!("no rule allows the host {}", target.authority())));
        };
        let Provider { name, rules, .. } = &**provider;
        if rules.mode != Mode::Http {
            let (authority, mode) = (target.authority(), rules.mode.as_str());
            let message = if rules.mode.is_unread() {
                format!("`{name}` relays {authority} unopened, and takes no HTTP request there")
            } else {
                format!("`{name}` has {authority} in mode \"{mode}\", and takes no HTTP request there")
            };
            return Err(Reason::HostNotAllowed.refuse(message));
        }
        if rules.has_credential() && !target.tls {
            let message = format!("`{name}` has a credential, so {} is reached over HTTPS only", target.host);
            return Err(Reason::HostNotAllowed.refuse(message));
        }
        if rules.base_url.is_some() && !listed {
            return Err(
                Reason::HostNotAllowed.refuse(format!("`{name}` has a `base_url`, so nothing goes to {}", target.host))
            );
        }
        let request = || format!("{method} {}{}", target.authority(), path.as_str());
        let neighbours = self.neighbours(provider, target);
        if neighbours.iter().chain([provider]).any(|provider| is_never_sent(method, &provider.rules)) {
            return Err(Reason::EndpointNotAllowed.refuse(format!("{} is never sent through `{name}`", request())));
        }
        let find = |list: &[Endpoint], segments: &[Cow<'_, [u8]>]| claim.permitting(list, target, method, segments);
        let denial = |segments: &[Cow<'_, [u8]>]| {
            rules.deny.iter().find(|rule| is_on_host(rule, target, true) && rule.forbids(method, segments))
        };
        let (denied, allowing) = (denial(path.segments()), find(&rules.allow, path.segments()));
        let others = &path.readings()[1..];
        let holds_throughout = |list: &[Endpoint], first: usize| {
            others.iter().all(|segments| find(list, segments).is_some() || list[first].covers_reading(segments))
        };
        let everywhere = |list| find(list, path.segments()).is_some_and(|first| holds_throughout(list, first));
        // A neighbour's `ask` can match here only by another spelling of its endpoint.
        let is_unambiguous = allowing.is_some_and(|first| holds_throughout(&rules.allow, first))
            && others.iter().all(|segments| denial(segments).is_none())
            && neighbours.iter().all(|other| forbidding(&other.rules.ask, target, method, path).is_none());
        match (denied, allowing, is_unambiguous) {
            (Some(rule), ..) => Err(Reason::EndpointNotAllowed
                .refuse(format!("{} is refused by the rule `deny = \"{rule}\"` of `{name}`", request()))
                .by_rule(rule.as_str())),
            (None, None, _) => {
                let others: String = neighbours.iter().map(|other| format!(" or `{}`", other.name)).collect();
                Err(Reason::EndpointNotAllowed.refuse(format!("no rule of `{name}`{others} allows {}", request())))
            }
            (None, Some(_), false) => Err(Reason::BadPath.refuse(format!(
                "servers differ on the escapes, `;` or `//` in {}, and `{name}` does not allow every reading",
                request()
            ))),
            (None, Some(rule), true) => Ok(Permit {
                provider: provider.clone(),
                neighbours,
                rule: Some(rule),
                approval_scope: forbidding(&rules.ask, target, method, path)
                    .map(|index| format!("\"{}\" of `{name}`", rules.ask[index])),
                target: target.clone(),
                own_credentials: everywhere(&rules.own_credentials),
                opaque: everywhere(&rules.opaque),
                basis: Basis::Rules,
            }),
        }
    }

    /// A permit for the refresh of a placeholder login, which the gateway answers itself.
    pub fn permit_refresh(&self, target: &Target, method: &Method, path: &Path<'_>) -> Option<Permit> {
        let mut providers = self.providers_of(&target.host, target.port);
        Some(Permit {
            provider: providers.find(|provider| provider.answers_refresh(target, method, path))?.clone(),
            neighbours: Vec::new(),
            rule: None,
            approval_scope: None,
            target: target.clone(),
            own_credentials: false,
            opaque: false,
            basis: Basis::Refresh,
        })
    }

    /// For `--warn` and for approvals of unknown hosts: a permit for what only lacks an `allow` rule. `provider` is the
    /// one that [`Self::provider_for`] gave.
    pub fn permit_unlisted(
        &self,
        provider: Option<&Arc<Provider>>,
        target: &Target,
        method: &Method,
        path: &Path<'_>,
    ) -> Option<Permit> {
        let provider = match provider {
            None => Arc::new(Provider::new("unlisted".parse().ok()?, ProviderRules::default(), None)),
            Some(provider) => provider.clone(),
        };
        let neighbours = self.neighbours(&provider, target);
        let is_denied = |rule: &Endpoint| {
            rule.host.as_ref().is_none_or(|pattern| pattern.matches(&target.host))
                && path.readings().iter().any(|segments| rule.forbids(method, segments))
        };
        // A dialect that is code knows only the endpoints that its rule file lists.
        let lets_pass = |rules: &ProviderRules| {
            rules.mode == Mode::Http
                && rules.protocol().is_none()
                && (target.tls || !rules.has_credential())
                && !is_never_sent(method, rules)
                && !rules.deny.iter().any(is_denied)
        };
        // Through a neighbour, the request must not get round an approval or the reading of its body.
        let neighbour_lets_pass = |other: &Arc<Provider>| {
            lets_pass(&other.rules)
                && !other.rules.ask.iter().any(is_denied)
                && (other.dialect.is_none() || provider.dialect.is_some())
        };
        let may_pass = lets_pass(&provider.rules) && neighbours.iter().all(neighbour_lets_pass);
        may_pass.then(|| Permit {
            provider,
            neighbours,
            rule: None,
            approval_scope: None,
            target: target.clone(),
            own_credentials: false,
            opaque: false,
            basis: Basis::Rules,
        })
    }

    /// A permit to follow a link that `provider` has handed out. It carries no credential, and no dialect reads it.
    ///
    /// There is none where another provider names the link's host, or a `deny` or `ask` rule matches: the rules decide.
    pub fn permit_link(
        &self,
        provider: &Provider,
        target: &Target,
        method: &Method,
        path: &Path<'_>,
    ) -> Option<Permit> {
        let rules = &provider.rules;
        let may_go = (provider.has_download_host(target) || provider.lists(target))
            && rules.base_url.is_none()
            && self.providers_of(&target.host, target.port).all(|other| other.name == provider.name)
            && [&rules.deny, &rules.ask].iter().all(|list| forbidding(list, target, method, path).is_none());
        may_go.then(|| Permit {
            provider: provider.bare(),
            neighbours: Vec::new(),
            rule: None,
            approval_scope: None,
            target: target.clone(),
            own_credentials: false,
            opaque: false,
            basis: Basis::Link,
        })
    }

    pub fn asks(&self) -> bool {
        self.rules.unknown_hosts == UnknownHosts::Ask
            || self.providers.iter().any(|provider| !provider.rules.ask.is_empty())
    }

    /// The claims of the most specific pattern that names this host and port.
    fn claims(&self, host: &Host, port: u16) -> impl Iterator<Item = &Claim> + Clone {
        let above = host.parents().filter_map(|parent| self.below.get(parent));
        let mut patterns = self.exact.get(host).into_iter().chain(above);
        let nearest = patterns.find(|claims| claims.iter().any(|claim| claim.port == port));
        nearest.into_iter().flatten().filter(move |claim| claim.port == port)
    }

    fn claim_for(
        &self,
        target: &Target,
        method: &Method,
        path: &Path<'_>,
        is_meant: impl Fn(&Provider) -> bool,
    ) -> Option<&Claim> {
        let mut claims = self.claims(&target.host, target.port);
        if claims.clone().nth(1).is_none() {
            return claims.next();
        }
        // Each test counts only among the claims that the tests before it leave equal. So any provider's `deny` wins.
        claims.min_by_key(|claim| {
            let provider = &claim.provider;
            let index = provider.rules.found_index.as_ref().filter(|index| index.below(path.as_str()).is_some());
            std::cmp::Reverse((
                provider.answers_refresh(target, method, path),
                forbidding(&provider.rules.deny, target, method, path).is_some(),
                claim.permitting(&provider.rules.allow, target, method, path.segments()).is_some(),
                // Of two indexes on one host, one may lie below the other.
                index.map(|index| index.path().len()),
                is_meant(provider),
                provider.rules.dialect.is_some(),
                provider.rules.has_credential(),
            ))
        })
    }

    fn neighbours(&self, provider: &Provider, target: &Target) -> Vec<Arc<Provider>> {
        self.providers_of(&target.host, target.port).filter(|other| other.name != provider.name).cloned().collect()
    }
}

fn is_https_host(pattern: &HostPattern, target: &Target) -> bool {
    target.tls && pattern.matches(&target.host) && pattern.port.unwrap_or(443) == target.port
}

/// Whether `rule` applies on the target's host. `without_host` is the answer for a rule that names none.
fn is_on_host(rule: &Endpoint, target: &Target, without_host: bool) -> bool {
    rule.host.as_ref().map_or(without_host, |pattern| pattern.matches_at(&target.host, target.port))
}

/// The first of `rules` that forbids some reading of this request.
fn forbidding(rules: &[Endpoint], target: &Target, method: &Method, path: &Path<'_>) -> Option<usize> {
    rules.iter().position(|rule| {
        is_on_host(rule, target, true) && path.readings().iter().any(|segments| rule.forbids(method, segments))
    })
}

/// TRACE would echo the credential, and CONNECT would open a tunnel that nothing reads.
fn is_never_sent(method: &Method, rules: &ProviderRules) -> bool {
    let is = |other: &str| method.as_str().eq_ignore_ascii_case(other);
    is("CONNECT") || (rules.has_credential() && (is("TRACE") || is("TRACK")))
}

impl Permit {
    pub fn provider(&self) -> &Arc<Provider> {
        &self.provider
    }

    /// The other providers that share the host.
    pub fn neighbours(&self) -> &[Arc<Provider>] {
        &self.neighbours
    }

    /// The permit's own provider, and then its neighbours.
    pub fn providers_of_host(&self) -> impl Iterator<Item = &Arc<Provider>> {
        [&self.provider].into_iter().chain(&self.neighbours)
    }

    /// Whether the reply is scrubbed, metered or filtered. A neighbour's secret is scrubbed too.
    pub fn reads_replies(&self) -> bool {
        self.provider.reads_replies() || self.neighbours.iter().any(|other| other.rules.has_credential())
    }

    /// `None` for an unlisted request, which gets no credential.
    pub fn rule(&self) -> Option<&str> {
        if self.follows_link() {
            return Some(LINK_RULE);
        }
        if self.is_login() {
            return Some(self.provider.rules.mode.as_str());
        }
        self.rule.map(|rule| self.provider.rules.allow[rule].as_str())
    }

    /// What a person must approve first, if anything.
    pub fn approval_scope(&self) -> Option<&str> {
        self.approval_scope.as_deref()
    }

    /// The same permit, held until a person approves `scope`.
    pub fn needing_approval(self, scope: String) -> Self {
        Self { approval_scope: Some(scope), ..self }
    }

    /// The same permit, held for `scope` as well as for what it already waits for.
    ///
    /// With both in the scope, a yes to the earlier one for the whole session does not answer this one too.
    pub fn also_needing_approval(self, scope: String) -> Self {
        let both = self.approval_scope().map(|earlier| format!("{earlier} and {scope}"));
        self.needing_approval(both.unwrap_or(scope))
    }

    /// Whether the request follows a link that an allowed reply handed out.
    pub fn follows_link(&self) -> bool {
        self.basis == Basis::Link
    }

    /// Whether the gateway answers the request itself, and sends nothing.
    pub fn is_answered_locally(&self) -> bool {
        self.basis == Basis::Refresh
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub fn allows_own_credentials(&self) -> bool {
        self.own_credentials
    }

    /// The dialect that must read this request's body.
    pub fn dialect(&self) -> Option<&Arc<Dialect>> {
        self.provider.dialect.as_ref().filter(|_| !self.opaque)
    }
}

impl Target {
    /// The host, with its port unless that is the scheme's own.
    pub fn authority(&self) -> String {
        match (self.tls, self.port) {
            (true, 443) | (false, 80) => self.host.as_text().into(),
            (_, port) => [&self.host.as_text(), ":", &port.to_string()].concat(),
        }
    }
}

impl From<&Url> for Target {
    fn from(url: &Url) -> Self {
        Self { tls: url.tls, host: url.host.clone(), port: url.port }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}
