//! `[leaks]` for what a call sends after it has passed the request path.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use keyweir_config::{refusal::Refusal, schema::LeakAction};
use tokio::task::block_in_place;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Context, Exchange, Report};
use crate::{
    audit::record::Outcome,
    inspect::leaks::{Search, StreamSearch},
    memory::MemoryReservation,
    session::Session,
};

/// How soon a stream that is open learns of a change to a listed file.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Searches the later parts of one call. The call is on record as allowed by then, so a secret gets a record of its own.
pub struct LeakWatch {
    session: Arc<Session>,
    search: Arc<Search>,
    action: LeakAction,
    report: Report,
    /// `None` once a stream has had its one warning.
    stream: Option<StreamSearch>,
    /// Ends the task that [`Self::follow_files`] has started.
    _following_files: Option<DropGuard>,
}

impl LeakWatch {
    /// A watch for the call that `report` describes. `None` while `[leaks]` is off, and under `explain`.
    pub fn new(context: Context<'_>, report: &Report) -> Option<Self> {
        Self::with_search(context, context.leak_search(report.target.as_ref()?)?.into(), report)
    }

    pub fn with_search(context: Context<'_>, search: Arc<Search>, report: &Report) -> Option<Self> {
        Some(Self {
            session: context.session()?.clone(),
            stream: Some(StreamSearch::new(search.clone())),
            search,
            action: context.leak_action(),
            report: report.of_same_call(),
            _following_files: None,
        })
    }

    /// A watch for the same call that has seen nothing yet.
    pub fn restarted(&self) -> Self {
        Self {
            session: self.session.clone(),
            search: self.search.clone(),
            action: self.action,
            report: self.report.of_same_call(),
            stream: Some(StreamSearch::new(self.search.clone())),
            _following_files: None,
        }
    }

    /// Checks the listed files for as long as this watch lives, so that [`Self::renew`] finds their changes.
    /// Otherwise only a new call would check them.
    pub fn follow_files(self) -> Self {
        let (gateway, ended) = (self.session.gateway.clone(), CancellationToken::new());
        let guard = ended.clone().drop_guard();
        tokio::spawn(async move {
            while ended.run_until_cancelled(tokio::time::sleep(REFRESH_INTERVAL)).await.is_some() {
                gateway.active().refresh_leaks().await;
            }
        });
        Self { _following_files: Some(guard), ..self }
    }

    /// Takes in the values that have been listed since the call began.
    pub fn renew(&mut self) {
        let active = self.session.gateway.active();
        if let Some(search) = active.leaks.as_ref().and_then(|watchlist| self.search.renewed(watchlist.finder())) {
            self.search = search.into();
            self.stream.iter_mut().for_each(|stream| stream.go_on_with(self.search.clone()));
        }
    }

    pub fn search(&self) -> &Search {
        &self.search
    }

    /// An empty reservation for what is decoded to be searched.
    pub fn buffer_memory(&self) -> MemoryReservation {
        self.session.memory.for_buffers(&self.session.gateway.active().config.limits)
    }

    /// Whether a secret is only recorded, so that nothing needs to be held back.
    pub fn only_warns(&self) -> bool {
        self.action == LeakAction::Warn
    }

    /// Searches a text that is whole. `part` names it, as in "a trailer". After an error, the text must not leave.
    pub fn check(&mut self, part: &str, text: &[u8]) -> Result<(), Refusal> {
        self.search.find(text).map_or(Ok(()), |leak| self.found(leak.refusal(part)))
    }

    /// Takes the next piece of a stream, and returns what may now leave. After an error, nothing more may.
    pub fn pass(&mut self, part: &str, piece: Bytes, is_last: bool) -> Result<Bytes, Refusal> {
        self.renew();
        let Some(stream) = &mut self.stream else { return Ok(piece) };
        let is_heavy = stream.unpacks(&piece);
        let mut push = || stream.push(piece.clone(), is_last);
        let pushed = if is_heavy { block_in_place(push) } else { push() };
        match pushed {
            Ok(searched) if self.action == LeakAction::Refuse => Ok(searched),
            Ok(_) => Ok(piece),
            Err(leak) => {
                self.found(leak.refusal(part))?;
                self.stream = None;
                Ok(piece)
            }
        }
    }

    /// How many bytes of the stream are being held.
    pub fn held(&self) -> usize {
        self.stream.as_ref().map_or(0, StreamSearch::held)
    }

    /// Queues the record of a secret. It returns the refusal, unless `[leaks]` only warns.
    pub fn found(&mut self, refusal: Refusal) -> Result<(), Refusal> {
        let (only_warns, session, report) = (self.only_warns(), &self.session, &mut self.report);
        report.reopen(session);
        if only_warns {
            report.leak = Some(Box::new(refusal));
            report.allow(session)?;
            // Every request that is let through has a closing record.
            Exchange::new(session.clone(), report, None, None, None).outcome = Some(Outcome::Complete);
            return Ok(());
        }
        if !session.absorb_refusal(refusal.reason.as_str()) {
            report.stage(session, Some(&refusal))?;
        }
        Err(refusal)
    }
}
