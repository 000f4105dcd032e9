//! Events that come in floods. The first of a kind is recorded at once, and its repeats as a count.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use keyweir_config::values::Rate;
use parking_lot::Mutex;

use crate::audit::{
    Audit, SessionTag,
    record::{self, Decision},
};

const WINDOW: Duration = Duration::from_secs(5);
/// Past this many kinds in one window, the rest are counted together, without their names or addresses.
const MAX_KINDS: usize = 512;

/// Counts the repeated events of one session, or of senders that belong to none.
pub struct Repeats {
    audit: Arc<Audit>,
    session: Option<Arc<SessionTag>>,
    /// The events of the present window.
    counts: Mutex<HashMap<Repeated, Tally>>,
    /// When the current period of `[limits] refusal_records` began, and the refusals in it.
    refusals: Mutex<(Instant, u32)>,
}

/// An event that may come in floods. Equal ones are counted together.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Repeated {
    Dns {
        name: String,
        kind: String,
    },
    Packet {
        protocol: String,
        to: Destination,
        source: Option<IpAddr>,
    },
    /// A connection that was closed unread.
    Connection {
        reason: &'static str,
        to: Destination,
        source: Option<IpAddr>,
    },
    /// A request or connection that was refused past the session's allowance of records.
    Refusal {
        reason: &'static str,
    },
}

/// One kind of event in one window.
struct Tally {
    repeats: u64,
    /// The id that its refusals and its records share, where the sender gets a reply.
    id: Option<String>,
}

/// An address and a port, as far as they are known.
type Destination = (Option<IpAddr>, Option<u16>);

impl Repeats {
    pub fn new(audit: Arc<Audit>, session: Option<Arc<SessionTag>>) -> Arc<Self> {
        Arc::new(Self { audit, session, counts: Mutex::default(), refusals: Mutex::new((Instant::now(), 0)) })
    }

    /// True if the refusal is past the allowance, and has been counted in place of a record of its own.
    pub fn absorb_refusal(self: &Arc<Self>, reason: &'static str, allowance: Rate) -> bool {
        let mut refusals = self.refusals.lock();
        if refusals.0.elapsed() >= allowance.per {
            *refusals = (Instant::now(), 0);
        }
        if refusals.1 < allowance.count {
            refusals.1 += 1;
            return false;
        }
        drop(refusals);
        self.note(Repeated::Refusal { reason });
        true
    }

    /// Records the first event of its kind in this window, and counts the others.
    pub fn note(self: &Arc<Self>, event: Repeated) {
        self.count(event, None);
    }

    /// The same for an event whose sender gets a refusal. Returns the id under which its record can be found.
    pub fn note_with_id(self: &Arc<Self>, event: Repeated) -> String {
        let fresh = self.audit.new_id();
        self.count(event, Some(&fresh)).unwrap_or(fresh)
    }

    /// Returns the id of the event's kind, which is `id` if this is the first of them.
    fn count(self: &Arc<Self>, event: Repeated, id: Option<&str>) -> Option<String> {
        let mut counts = self.counts.lock();
        if counts.is_empty() {
            let repeats = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(WINDOW).await;
                repeats.flush();
            });
        }
        let event = if counts.len() < MAX_KINDS || counts.contains_key(&event) { event } else { event.anonymous() };
        let tally = counts.entry(event).and_modify(|tally| tally.repeats += 1).or_insert_with_key(|event| {
            self.write(event, 1, id);
            Tally { repeats: 0, id: id.map(Into::into) }
        });
        tally.id.clone()
    }

    /// Ends the window, and records the counts.
    pub fn flush(&self) {
        let counts = std::mem::take(&mut *self.counts.lock());
        for (event, tally) in counts.iter().filter(|(_, tally)| tally.repeats > 0) {
            self.write(event, tally.repeats, tally.id.as_deref());
        }
    }

    fn write(&self, event: &Repeated, count: u64, id: Option<&str>) {
        let session = self.session.as_deref();
        match *event {
            Repeated::Dns { ref name, ref kind } => {
                self.audit.note(session, &record::Dns { name, r#type: kind, count })
            }
            Repeated::Packet { ref protocol, to: (address, port), source } => {
                let reason = session.is_none().then_some("unknown_session");
                self.audit.note(
                    session,
                    &record::Packet { decision: Decision::Deny, protocol, address, port, count, reason, source },
                );
            }
            Repeated::Connection { reason, to: (address, port), source } => {
                let (reason, port, count) = (Some(reason), port.unwrap_or(0), Some(count));
                let event = record::Connection {
                    decision: Decision::Deny,
                    reason,
                    address,
                    port,
                    id,
                    source,
                    count,
                    ..Default::default()
                };
                self.audit.note(session, &event);
            }
            Repeated::Refusal { reason } => {
                let (reason, count) = (Some(reason), Some(count));
                let detail = Some("refusals past `[limits] refusal_records`, which are only counted");
                self.audit.note(
                    session,
                    &record::Connection { decision: Decision::Deny, reason, count, detail, ..Default::default() },
                );
            }
        }
    }
}

impl Repeated {
    /// The event without its name or address.
    fn anonymous(self) -> Self {
        match self {
            Self::Dns { .. } => Self::Dns { name: "*".into(), kind: "*".into() },
            Self::Packet { protocol, .. } => Self::Packet { protocol, to: (None, None), source: None },
            Self::Connection { reason, .. } => Self::Connection { reason, to: (None, None), source: None },
            Self::Refusal { .. } => self,
        }
    }
}
