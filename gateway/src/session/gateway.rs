//! What all sessions of one process share.

use std::{
    path::Path,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::future::BoxFuture;
use keyweir_config::Config;
use parking_lot::Mutex;
use tokio::{sync::Notify, task::block_in_place};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    active::{ActiveConfig, BrokerServices},
    approvals::Approvals,
    fleet::Grace,
    takeover::Takeover,
};
use crate::{
    audit::{
        Audit,
        fleet::FleetLog,
        record::{self, ConfigOutcome},
    },
    capture::Captures,
    store::Store,
};

/// How long tasks that have been cut off get to queue their last records.
const LAST_RECORDS_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Gateway {
    pub store: Store,
    pub audit: Arc<Audit>,
    pub approvals: Approvals,
    pub captures: Captures,
    /// The bytes that are held for all sessions now.
    pub held: Arc<AtomicUsize>,
    /// Once this is cancelled, no new connection is taken, and open ones close after their requests.
    pub draining: CancellationToken,
    /// Everything that serves a workload.
    pub tasks: TaskTracker,
    pub takeover: Takeover,
    pub(super) grace: Grace,
    active: ArcSwap<ActiveConfig>,
    reloaded: Notify,
    services: Arc<BrokerServices>,
    /// What is still to be done once the audit log has been closed.
    last_steps: Mutex<Vec<BoxFuture<'static, ()>>>,
}

impl Gateway {
    pub async fn open(config: Config, state_directory: &Path) -> anyhow::Result<Arc<Self>> {
        let services = Arc::new(BrokerServices::default());
        let (active, store) = ActiveConfig::open_with(config, state_directory, &services).await?;
        let key = store.key().audit_key()?;
        let fleet = FleetLog::of(&store)?;
        let audit = block_in_place(|| Audit::open_for_gateway(state_directory, key, active.config.audit, fleet))?;
        services.record_in(audit.clone());
        active.warn_of_leak_settings();
        audit.note(None, &record::Config { outcome: ConfigOutcome::Loaded, detail: None, actor: None });
        Ok(Arc::new(Self {
            captures: Captures::start(store.clone(), active.config.capture.as_ref(), active.leaks.clone())?,
            store,
            audit,
            approvals: Approvals::default(),
            held: Arc::default(),
            draining: CancellationToken::new(),
            tasks: TaskTracker::new(),
            takeover: Takeover::default(),
            grace: Grace::default(),
            active: ArcSwap::from_pointee(active),
            reloaded: Notify::new(),
            services,
            last_steps: Mutex::default(),
        }))
    }

    /// The configuration in force at this moment.
    pub fn active(&self) -> Arc<ActiveConfig> {
        self.active.load_full()
    }

    /// Whether `[leaks]` is on at this moment.
    pub fn has_leaks(&self) -> bool {
        self.active.load().leaks.is_some()
    }

    pub fn is_active(&self, config: &Arc<ActiveConfig>) -> bool {
        Arc::ptr_eq(&self.active.load(), config)
    }

    /// Builds what a new configuration needs, and changes nothing yet. It may read files.
    pub fn prepare(&self, config: Config) -> anyhow::Result<ActiveConfig> {
        self.active().successor(config, &self.store, &self.services)
    }

    /// Puts a prepared configuration in force.
    pub fn switch(&self, active: ActiveConfig) {
        self.services.send_through(&active.upstream);
        self.captures.configure(active.config.capture.as_ref(), active.leaks.clone());
        active.warn_of_leak_settings();
        self.active.store(Arc::new(active));
        self.reloaded.notify_waiters();
    }

    /// For a retired process that cannot read the configuration in force. From now on, no session has a profile.
    pub fn withdraw_all_rules(&self) {
        self.takeover.lose_rules();
        self.reloaded.notify_waiters();
        self.draining.cancel();
    }

    /// Returns once a reload has made `is_allowed` false.
    pub async fn until_withdrawn(&self, is_allowed: impl Fn(&Arc<ActiveConfig>) -> bool) {
        loop {
            let reloaded = self.reloaded.notified();
            if !is_allowed(&self.active()) {
                return;
            }
            reloaded.await;
        }
    }

    /// Lets what is under way finish, for at most `timeout`.
    pub async fn drain(&self, timeout: Duration) {
        self.draining.cancel();
        self.tasks.close();
        let _ = tokio::time::timeout(timeout, self.tasks.wait()).await;
    }

    /// Writes the last tokens, charges and records. Call it when every session has ended.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.drain(LAST_RECORDS_TIMEOUT).await;
        self.active().broker.settle().await;
        self.captures.flush().await;
        let stored = self.store.close().await;
        let closed = self.audit.close().await;
        let last_steps = std::mem::take(&mut *self.last_steps.lock());
        futures_util::future::join_all(last_steps).await;
        closed.and(stored.map_err(Into::into))
    }

    /// Has [`Self::close`] run `step` after the last record, as an export must.
    pub fn after_close(&self, step: impl Future<Output = ()> + Send + 'static) {
        self.last_steps.lock().push(Box::pin(step));
    }
}
