//! The audit log. Its rule is: no record, no request.
//!
//! A caller encodes its event into the [`queue`] and never touches a file. The [`writer`] thread links each event into
//! a signed hash [`chain`], writes it, and then wakes the requests that waited for it.

pub mod backward;
mod batch;
mod chain;
mod chain_end;
pub mod cursor;
pub mod ends;
pub mod entry;
mod fields;
mod file;
pub mod fleet;
mod ids;
mod layout;
mod link;
mod mark;
mod pause;
mod pruned;
pub mod query;
mod queue;
pub mod read;
pub mod record;
mod rekeys;
mod retention;
mod tag;
pub mod verify;
mod verify_keys;
pub mod verify_lines;
mod writer;

use std::{
    io,
    path::Path,
    sync::{Arc, Weak, mpsc},
    thread,
    time::Duration,
};

use anyhow::Context;
use arc_swap::ArcSwap;
use aws_lc_rs::signature::Ed25519KeyPair;
use keyweir_config::{
    refusal::{Reason, Refusal},
    schema::Audit as Settings,
};
use parking_lot::Mutex;

use self::{
    chain::Chain,
    fleet::FleetLog,
    ids::Ids,
    pause::PauseRequest,
    queue::{Queue, Unavailable},
    record::{Decision, Event, RetentionOutcome},
    retention::Retention,
    writer::Writer,
};
pub use self::{
    chain_end::chains_in_use,
    layout::{Layout, read_public_key},
    mark::{Mark, Since},
    pause::Paused,
    queue::Ticket,
    rekeys::files_for_rekey,
    tag::SessionTag,
};

const PRUNE_INTERVAL: Duration = Duration::from_secs(10);
/// How long closing the log waits for old files to be removed.
const LAST_PRUNE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Audit {
    queue: Arc<Queue>,
    layout: Layout,
    /// The chains that this process has begun, in order. There is one, unless its file was taken away or its key changed.
    chains: Arc<Mutex<Vec<u64>>>,
    observers: ArcSwap<Vec<Arc<dyn Observer>>>,
    ids: Ids,
    /// `None` if the log is kept for ever. The lock is held during I/O, and no network thread takes it.
    retention: Option<Mutex<Retention>>,
    pauses: mpsc::Sender<PauseRequest>,
    fleet: Option<Arc<FleetLog>>,
}

/// Takes each event as it happens. It runs on the request's own thread, so it must be quick and must not block.
pub trait Observer: Send + Sync {
    fn observe(&self, session: Option<&SessionTag>, event: Event<'_>);
}

impl Audit {
    /// Begins a new chain in the state directory. This waits for the disk, so call it before serving traffic.
    pub fn open(state_directory: &Path, signing_key: Ed25519KeyPair, settings: Settings) -> anyhow::Result<Arc<Self>> {
        Self::open_for_gateway(state_directory, signing_key, settings, None)
    }

    /// The same, for a gateway. In a fleet its records have its name, and retention waits for their copy.
    pub fn open_for_gateway(
        state_directory: &Path,
        signing_key: Ed25519KeyPair,
        settings: Settings,
        fleet: Option<Arc<FleetLog>>,
    ) -> anyhow::Result<Arc<Self>> {
        let layout = Layout::new(state_directory);
        let key = Arc::new(signing_key);
        let context = || format!("cannot write the audit log in {}", layout.root.display());
        let gateway = fleet.as_deref().map(FleetLog::name);
        let mut chain = Chain::begin(layout.clone(), key.clone(), gateway).with_context(context)?;
        chain.flush().with_context(context)?;

        let (queue, chains) = (Arc::<Queue>::default(), Arc::new(Mutex::new(vec![chain.number])));
        let pauses = Writer::start(queue.clone(), chain, chains.clone(), settings)
            .context("cannot start the audit log's threads")?;
        let audit = Arc::new(Self {
            queue,
            chains,
            pauses,
            observers: ArcSwap::default(),
            ids: Ids::default(),
            retention: Retention::new(layout.clone(), key, settings, fleet.clone()).map(Mutex::new),
            layout,
            fleet,
        });
        if audit.retention.is_some() {
            let audit = Arc::downgrade(&audit);
            thread::Builder::new().name("audit-prune".into()).spawn(move || prune_regularly(&audit))?;
        }
        Ok(audit)
    }

    /// An id for a request or connection.
    pub fn new_id(&self) -> String {
        self.ids.next()
    }

    /// Records something that has already happened. It never waits: the record is written within milliseconds.
    pub fn note<'a>(&self, session: Option<&SessionTag>, event: impl Into<Event<'a>>) {
        let event = event.into();
        self.queue.push(session, event);
        self.publish(session, event);
    }

    /// Queues the record of something that may happen only once it is written. Follow it with [`Self::commit`].
    pub fn stage<'a>(&self, session: Option<&SessionTag>, event: impl Into<Event<'a>>) -> Result<Ticket, Refusal> {
        let event = event.into();
        let staged = self.queue.push_awaited(session, event).map_err(refusal);
        match (&staged, event) {
            (Ok(_), _) => self.publish(session, event),
            // The log cannot hold this refusal, but metrics and the console can.
            (Err(refusal), Event::Request(request)) => {
                let refused = record::Request {
                    decision: Decision::Deny,
                    reason: Some(refusal.reason.as_str()),
                    detail: Some(&refusal.message),
                    credential: None,
                    ..request.clone()
                };
                self.publish(session, Event::Request(&refused));
            }
            (Err(_), _) => {}
        }
        staged
    }

    /// Returns once a staged record is written. If the disk stalls, it fails within a few seconds.
    pub async fn commit(&self, ticket: Ticket) -> Result<(), Refusal> {
        self.queue.until_written(ticket).await.map_err(refusal)
    }

    /// [`Self::stage`] and [`Self::commit`] in one step.
    pub async fn record<'a>(&self, session: Option<&SessionTag>, event: impl Into<Event<'a>>) -> Result<(), Refusal> {
        let ticket = self.stage(session, event)?;
        self.commit(ticket).await
    }

    /// Waits until what has been noted is in the files, or writing has failed.
    pub async fn flush(&self) {
        let _ = self.queue.until_flushed().await;
    }

    /// Fails while records cannot be written, and says why.
    pub fn check(&self) -> Result<(), Refusal> {
        self.queue.check().map_err(refusal)
    }

    pub fn is_writable(&self) -> bool {
        self.queue.check().is_ok()
    }

    /// Whether requests come so fast that they share their writes.
    pub fn is_busy(&self) -> bool {
        self.queue.is_busy()
    }

    /// Sends `observer` every event from now on.
    pub fn subscribe(&self, observer: Arc<dyn Observer>) {
        self.observers.rcu(|observers| observers.iter().chain([&observer]).cloned().collect::<Vec<_>>());
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The records of the whole fleet, if this gateway is in one.
    pub fn fleet(&self) -> Option<&Arc<FleetLog>> {
        self.fleet.as_ref()
    }

    /// The numbers of this process's chains, in order. It writes to the last.
    pub fn chains(&self) -> Vec<u64> {
        self.chains.lock().clone()
    }

    /// The number of this process's first chain, which no other process on the state directory has.
    pub fn chain_number(&self) -> u64 {
        self.chains.lock().first().copied().unwrap_or_default()
    }

    /// A reader of the records that this process has written.
    pub fn reader(&self) -> io::Result<read::Reader> {
        read::Reader::new(self.layout.clone(), Some(self.chains()), false)
    }

    /// Ends the chain, and holds back all records until the result is dropped. This blocks.
    pub fn pause(&self) -> anyhow::Result<Paused<'_>> {
        Paused::begin(self.retention.as_ref().map(Mutex::lock), |request| {
            // If the writer has ended, the request is dropped, which fails the pause.
            let _ = self.pauses.send(request);
            self.queue.nudge();
        })
    }

    /// Writes what is queued and ends the chain. If the disk stalls, it fails within a few seconds.
    pub async fn close(self: &Arc<Self>) -> anyhow::Result<()> {
        if self.retention.is_some() && self.queue.until_flushed().await.is_ok() {
            let audit = self.clone();
            let _ = tokio::time::timeout(LAST_PRUNE_TIMEOUT, tokio::task::spawn_blocking(move || audit.prune())).await;
        }
        self.queue.close().await.context("cannot close the audit log")
    }

    fn publish(&self, session: Option<&SessionTag>, event: Event<'_>) {
        for observer in self.observers.load().iter() {
            observer.observe(session, event);
        }
    }

    /// Removes old files, and records what went. This waits for the disk.
    fn prune(&self) {
        let Some(retention) = &self.retention else { return };
        // Held to the end, so that closing the log waits for these records.
        let retention = retention.lock();
        let removed = match retention.prune() {
            Ok(removed) => removed,
            Err(error) => return tracing::error!("cannot remove old audit files: {error}"),
        };
        if removed.files > 0 {
            self.note(None, &record::Retention { outcome: RetentionOutcome::Removed, count: removed.files });
        }
        if removed.unexported_records > 0 {
            let count = removed.unexported_records;
            self.note(None, &record::Retention { outcome: RetentionOutcome::Unexported, count });
            tracing::error!(
                "retention removed {count} audit records before they were exported; \
                 check the collector, or raise `[audit] keep_size` and `keep_for`"
            );
        }
    }
}

fn refusal(reason: Unavailable) -> Refusal {
    Reason::AuditUnavailable.refuse(format!("nothing is sent while the audit log cannot be written ({reason})"))
}

/// Runs until the log is closed or dropped.
fn prune_regularly(audit: &Weak<Audit>) {
    while let Some(audit) = audit.upgrade().filter(|audit| !audit.queue.is_closing()) {
        audit.prune();
        drop(audit);
        thread::sleep(PRUNE_INTERVAL);
    }
}
