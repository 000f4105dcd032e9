//! What being in a fleet means for a gateway's sessions, and the way from `[store]` to the database.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use keyweir_broker::{OwnSecrets, placeholder::Placeholder};
use keyweir_config::{
    refusal::{Reason, Refusal},
    schema::{self, check_gateway_name},
};
use tokio::{sync::Notify, task::block_in_place};

use super::{Gateway, Session};
use crate::{
    store::{
        Fleet, GrantRow, Right, SessionRow, StoreError,
        postgres::{CALL_TIMEOUT, Connector, DatabaseUrl, FleetSettings},
    },
    upstream::database_tls,
    wake::only_when_woken,
};

const NAME_VARIABLE: &str = "KEYWEIR_GATEWAY_NAME";
/// How many calls of one session the database gets at a time, so that a busy session leaves room for the others.
pub(super) const MAX_STORE_CALLS: usize = 3;

/// How much longer the sessions may be served without news from the fleet, which could be of a revocation.
pub(super) struct Grace {
    origin: Instant,
    /// In milliseconds after `origin`. Zero while this process serves no fleet's sessions.
    end: AtomicU64,
    ran_out: Notify,
}

impl Grace {
    /// `checked` is when the database was asked, in a call that has told of every revocation before it.
    pub fn renew(&self, checked: Instant, length: Duration) {
        self.end.fetch_max(((checked + length) - self.origin).as_millis() as u64, Relaxed);
    }

    /// It reads the clock, so that a process that was frozen serves nothing before it has asked again.
    pub fn has_run_out(&self) -> bool {
        let end = self.end.load(Relaxed);
        end != 0 && self.origin.elapsed() > Duration::from_millis(end)
    }

    pub fn cut_connections(&self) {
        self.ran_out.notify_waiters();
    }
}

impl Default for Grace {
    fn default() -> Self {
        Self { origin: Instant::now(), end: AtomicU64::new(0), ran_out: Notify::new() }
    }
}

impl Gateway {
    /// The fleet that shares this process's sessions. A `run` may use a fleet's budgets, but keeps its session to itself.
    pub fn fleet(&self) -> Option<&Arc<Fleet>> {
        self.store.fleet().filter(|_| self.grace.end.load(Relaxed) != 0)
    }
}

impl Session {
    /// Whether this gateway has the session's socket or address. Elsewhere, they could be another workload's.
    ///
    /// That is the gateway that made it. A standing session is at home wherever the configuration defines it.
    pub fn is_at_home(&self) -> bool {
        self.identity.standing || self.gateway.store.is_home(self.identity.home.as_ref())
    }

    /// Completes when open connections must be cut, since a revocation may have been missed for too long.
    pub async fn until_grace_runs_out(&self) {
        match self.gateway.fleet() {
            Some(_) => only_when_woken(self.gateway.grace.ran_out.notified()).await,
            None => std::future::pending().await,
        }
    }

    /// Tells the fleet's other gateways of a right that a person has given this session.
    pub async fn share_grant(&self, right: Right, actor: &str, place: &str) -> Result<(), StoreError> {
        let Some(fleet) = self.gateway.fleet() else { return Ok(()) };
        fleet.add_grant(&self.identity.account, &GrantRow { right, actor: actor.into(), place: place.into() }).await
    }

    /// Makes a request's call to the store, after the session's earlier ones.
    pub(super) async fn in_turn_at_store<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        if self.gateway.store.fleet().is_none() {
            return call.await;
        }
        let turn = tokio::time::timeout(CALL_TIMEOUT, self.store_calls.acquire()).await;
        let _turn = turn.map_err(|_| StoreError::Unreachable("too many requests are waiting for it".into()))?;
        call.await
    }

    pub(super) fn check_grace(&self) -> Result<(), Refusal> {
        if !self.gateway.grace.has_run_out() {
            return Ok(());
        }
        Err(Reason::StoreUnavailable.refuse(
            "the gateway's database has not been available for longer than `[store] grace`, so it cannot tell whether \
             this session has been revoked",
        ))
    }

    /// Where two gateways have each made a placeholder for a new provider, the one that was stored counts.
    pub(super) fn take_placeholders_of(&self, row: &SessionRow) {
        let read = |(provider, own): (&String, &Placeholder)| Some((provider.parse().ok()?, Arc::new(own.clone())));
        self.placeholders.store(Arc::new(row.placeholders.iter().filter_map(read).collect()));
    }

    /// A host that this release cannot read is left out, which takes a right away and never adds one.
    pub(super) fn adopt_grants(&self, grants: Vec<GrantRow>) {
        for grant in grants {
            match grant.right {
                Right::Scope(scope) => self.grant(scope),
                Right::Host(host) => host.parse().iter().for_each(|host| self.allowed_hosts.add(host)),
            }
        }
    }
}

pub(super) async fn settings(store: &schema::Store, own_secrets: &OwnSecrets) -> anyhow::Result<FleetSettings> {
    let from_variable = std::env::var_os(NAME_VARIABLE).filter(|name| !name.is_empty());
    let from_variable = from_variable.map(|name| name.to_string_lossy().into_owned());
    from_variable.as_deref().map_or(Ok(()), check_gateway_name).map_err(|why| anyhow!("{NAME_VARIABLE}: {why}"))?;
    Ok(FleetSettings {
        connector: connector(store, own_secrets).await?,
        name: from_variable.or_else(|| store.gateway.clone()),
        connections: store.connections,
    })
}

/// Reads the URL and the certificates as they are now.
pub(super) async fn connector(store: &schema::Store, own_secrets: &OwnSecrets) -> anyhow::Result<Connector> {
    let text = own_secrets.store_url().await.context("`[store] url`")?;
    let url = DatabaseUrl::parse(&text, store.ca_file.as_deref());
    let url = url.map_err(|why| anyhow!("`[store] url`: {}: {why}", store.url))?;
    let tls = block_in_place(|| database_tls(url.ca_file.as_deref()))?;
    Ok(Connector::new(url, tls))
}
