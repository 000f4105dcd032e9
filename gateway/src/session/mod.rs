//! A session is one workload's stay: its profile, its certificate authority, its placeholders and its share of the
//! gateway.

mod active;
mod actor;
mod ages;
mod allowed_hosts;
pub mod approvals;
pub mod budget;
mod fleet;
mod gateway;
mod identity;
pub mod kit;
mod leaks;
mod names;
mod narrowing;
pub mod needs;
mod placeholders;
mod rate;
pub mod registry;
pub mod repeats;
pub mod sockets;
pub mod takeover;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use arc_swap::ArcSwap;
use futures_util::future::select;
use keyweir_broker::{authority::Authority, leaks::Finder, scrub::Scrubber};
use keyweir_config::{
    Config,
    host::Host,
    policy::{NARROW_RULE, Profile},
    refusal::{Reason, Refusal},
    values::Name,
};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::{
    active::ActiveConfig,
    actor::Actor,
    allowed_hosts::AllowedHosts,
    gateway::Gateway,
    identity::{Identity, SESSION_ACCOUNT, options_from_row},
    names::Names,
    placeholders::Placeholders,
};
use self::{
    ages::KnownAges, approvals::Granted, budget::RunningCost, narrowing::NarrowedProviders, rate::Rates,
    repeats::Repeats,
};
use crate::{
    audit::{
        SessionTag,
        record::{self, Event, Outcome, SessionOutcome},
    },
    inspect::protocol::links::Links,
    memory::MemoryAccount,
    store::SessionRow,
    upstream::PoolOwner,
    wake::only_when_woken,
};

/// Lookups and heavy inspections each take a thread from a pool that all sessions share. Past these numbers, a
/// session's work waits its turn.
const MAX_LOOKUPS: usize = 32;
const MAX_HEAVY_WORK: usize = 4;
/// Work on more bytes than this is heavy.
const MAX_INLINE_SIZE: usize = 1 << 20;

pub struct Session {
    pub gateway: Arc<Gateway>,
    pub identity: Identity,
    /// What each of its records says about it.
    pub tag: Arc<SessionTag>,
    pub authority: Authority,
    /// The made-up addresses that its DNS queries have got.
    pub names: Mutex<Names>,
    pub repeats: Arc<Repeats>,
    pub rates: Rates,
    pub ages: KnownAges,
    pub links: Links,
    pub allowed_hosts: AllowedHosts,
    pub cost: RunningCost,
    pub memory: Arc<MemoryAccount>,
    pub pool_owner: Arc<PoolOwner>,
    /// One permit for each connection that it may have open.
    pub connections: Arc<Semaphore>,
    pub lookups: Arc<Semaphore>,
    /// Cancelled when the session ends.
    pub ended: CancellationToken,
    ending: OnceLock<Ending>,
    granted: Granted,
    requests: Arc<Semaphore>,
    heavy_work: Semaphore,
    store_calls: Semaphore,
    /// Requests that wait for room in a budget stand in line here.
    budget_queue: tokio::sync::Mutex<()>,
    /// Whether it is in the store, as the sessions of `serve` are.
    is_stored: AtomicBool,
    narrowed: NarrowedProviders,
    placeholders: ArcSwap<Placeholders>,
    /// Keeps each provider's current scrubber alive between requests.
    scrubbers: Mutex<BTreeMap<Name, Arc<Scrubber>>>,
    /// For `[leaks]`: finds the secrets that the session has brought.
    own_secrets_finder: OnceLock<Arc<Finder>>,
}

/// Why a session ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Revoked,
    Expired,
    /// A standing session has left the configuration.
    Removed,
    GatewayStopped,
}

impl Session {
    pub async fn create(gateway: &Arc<Gateway>, identity: Identity) -> anyhow::Result<Arc<Self>> {
        let active = gateway.active();
        let profile = active.config.profile(identity.options.profile.as_ref()).map_err(anyhow::Error::msg)?;
        let only_hosts = active.config.tls.name_constraints.then(|| hosts_of(&active.config, profile));
        let authority = Authority::create(only_hosts.as_deref(), SystemTime::now())?;
        let session = Self::new(gateway, identity, authority, Placeholders::new());
        session.complete_placeholders(&active).await?;
        Ok(session)
    }

    pub fn restore(gateway: &Arc<Gateway>, row: SessionRow) -> anyhow::Result<Arc<Self>> {
        let identity = Identity::from_row(row.identity).map_err(anyhow::Error::msg)?;
        let mut placeholders = Placeholders::new();
        for (provider, placeholder) in row.placeholders {
            placeholders.insert(provider.parse().map_err(anyhow::Error::msg)?, Arc::new(placeholder));
        }
        Ok(Self::new(gateway, identity, Authority::restore(row.authority)?, placeholders))
    }

    pub fn name(&self) -> &str {
        self.identity.name.as_str()
    }

    /// The profile under which the session is served now. Without one, nothing is allowed.
    pub fn profile<'a>(&self, active: &'a ActiveConfig) -> Result<&'a Arc<Profile>, Refusal> {
        self.check_grace()?;
        self.configured_profile(active)
    }

    /// The session's profile. A reload may have taken it away, or left `narrow` unfit for it.
    fn configured_profile<'a>(&self, active: &'a ActiveConfig) -> Result<&'a Arc<Profile>, Refusal> {
        if self.gateway.takeover.lacks_rules() {
            return Err(Reason::HostNotAllowed.refuse("the gateway has been replaced; use a new connection"));
        }
        // The error of the lookup lists the other profiles, which are not this workload's to know.
        let message = "this session's profile is no longer in the configuration";
        let gone = |_| Reason::HostNotAllowed.refuse(message).by_rule("profiles");
        let profile = active.config.profile(self.identity.options.profile.as_ref()).map_err(gone)?;
        let withdrawn = |why| Reason::HostNotAllowed.refuse(why).by_rule("namespaces");
        self.identity.options.check_namespace(profile).map_err(withdrawn)?;
        // Under a provider's new name, say, a narrowing would take nothing away.
        let unfit = |why| format!("this session's `narrow` no longer fits the configuration: {why}");
        let fits = self.identity.options.check_narrow(profile);
        fits.map_err(|why| Reason::HostNotAllowed.refuse(unfit(why)).by_rule(NARROW_RULE))?;
        Ok(profile)
    }

    /// Takes one of the places for requests under way.
    pub fn start_request(&self) -> Result<OwnedSemaphorePermit, Refusal> {
        let busy = |_| Reason::RateLimited.refuse("too many requests are under way (`[limits] requests_per_session`)");
        self.requests.clone().try_acquire_owned().map_err(busy)
    }

    /// Records an event of this session.
    pub fn note<'a>(&self, event: impl Into<Event<'a>>) {
        self.gateway.audit.note(Some(&self.tag), event);
    }

    /// True if the refusal has been counted, and gets no record of its own.
    pub fn absorb_refusal(&self, reason: &'static str) -> bool {
        self.repeats.absorb_refusal(reason, self.gateway.active().config.limits.refusal_records)
    }

    /// Runs `work` on `size` bytes. If they are many, it runs off the threads that serve other requests.
    pub async fn work_on<T>(&self, size: usize, work: impl FnOnce() -> T) -> T {
        if size <= MAX_INLINE_SIZE {
            return work();
        }
        let _turn = self.heavy_work.acquire().await;
        tokio::task::block_in_place(work)
    }

    pub fn note_outcome(&self, outcome: SessionOutcome, status: Option<u8>) {
        self.note(&record::Session { outcome, warn: self.identity.options.warn, status, actor: None });
    }

    /// Like [`Self::note_outcome`], for one that an operator may have caused.
    pub fn note_outcome_by(&self, outcome: SessionOutcome, actor: Option<&str>) {
        self.note(&record::Session { outcome, warn: self.identity.options.warn, status: None, actor });
    }

    /// Runs `work` until it or the session ends.
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        let ended = self.ended.clone();
        // Unboxed, the `async` block below would have room for it twice.
        let work = Box::pin(work);
        self.gateway.tasks.spawn(async move {
            if !ended.is_cancelled() {
                select(work, only_when_woken(ended.cancelled())).await;
            }
        });
    }

    /// Cuts every connection at once. If it is called again, the first reason stands.
    pub fn end(&self, ending: Ending) {
        self.ending.get_or_init(|| ending);
        self.ended.cancel();
        self.repeats.flush();
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending.get().copied()
    }

    pub fn has_ended(&self) -> bool {
        self.ending().is_some()
    }

    /// Who cut short a request or connection that is dropped now: the gateway if the session has ended, else the client.
    pub fn outcome_of_cut(&self) -> Outcome {
        match self.ending() {
            None if self.gateway.grace.has_run_out() => Outcome::StoreUnavailable,
            None => Outcome::ClientClosed,
            Some(Ending::Revoked) => Outcome::Revoked,
            Some(Ending::Expired) => Outcome::Expired,
            Some(Ending::Removed) => Outcome::RulesChanged,
            Some(Ending::GatewayStopped) => Outcome::GatewayStopped,
        }
    }

    fn is_stored(&self) -> bool {
        self.is_stored.load(Relaxed)
    }

    fn mark_stored(&self) {
        self.is_stored.store(true, Relaxed);
    }

    fn to_row(&self) -> SessionRow {
        let placeholders = self.placeholders.load();
        SessionRow {
            identity: self.identity.to_row(),
            authority: self.authority.record().clone(),
            placeholders: placeholders.iter().map(|(name, own)| (name.to_string(), (**own).clone())).collect(),
            removed: None,
        }
    }

    fn new(gateway: &Arc<Gateway>, identity: Identity, authority: Authority, placeholders: Placeholders) -> Arc<Self> {
        let config = &gateway.active().config;
        let tag = Arc::new(identity.tag());
        Arc::new(Self {
            gateway: gateway.clone(),
            authority,
            names: Mutex::new(Names::new(config.dns)),
            repeats: Repeats::new(gateway.audit.clone(), Some(tag.clone())),
            rates: Rates::default(),
            ages: KnownAges::default(),
            links: Links::default(),
            allowed_hosts: AllowedHosts::default(),
            cost: RunningCost::default(),
            memory: MemoryAccount::new(gateway.held.clone()),
            pool_owner: Arc::default(),
            connections: Arc::new(Semaphore::new(config.limits.connections_per_session as usize)),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            ended: CancellationToken::new(),
            ending: OnceLock::new(),
            granted: Granted::default(),
            requests: Arc::new(Semaphore::new(config.limits.requests_per_session as usize)),
            heavy_work: Semaphore::new(MAX_HEAVY_WORK),
            store_calls: Semaphore::new(fleet::MAX_STORE_CALLS),
            budget_queue: tokio::sync::Mutex::default(),
            is_stored: AtomicBool::new(false),
            narrowed: NarrowedProviders::default(),
            placeholders: ArcSwap::from_pointee(placeholders),
            scrubbers: Mutex::default(),
            own_secrets_finder: OnceLock::new(),
            identity,
            tag,
        })
    }
}

impl Ending {
    /// The outcome in the session's own record.
    pub fn session_outcome(self) -> SessionOutcome {
        match self {
            Self::Revoked => SessionOutcome::Revoked,
            Self::Expired => SessionOutcome::Expired,
            Self::Removed => SessionOutcome::Removed,
            Self::GatewayStopped => SessionOutcome::Ended,
        }
    }
}

/// Every host that a session of this profile may need a certificate for.
fn hosts_of(config: &Config, profile: &Profile) -> Vec<Host> {
    let mut hosts: Vec<Host> = config.saved_hosts().iter().map(|pattern| pattern.host.clone()).collect();
    for provider in &profile.providers {
        hosts.extend(provider.hosts().map(|(pattern, _)| pattern.host));
        hosts.extend(provider.rules.download_hosts.iter().map(|pattern| pattern.host.clone()));
    }
    hosts
}
