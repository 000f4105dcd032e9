//! What a server has been sent and has not answered yet, and what its answers have confirmed.
//!
//! The server answers messages in order. So a queue tells which statement each reply ends, which error stands for a
//! refusal, and which statement is behind a name.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
use http::StatusCode;
use keyweir_config::refusal::Refusal;

use super::wire::{self, Name};
use crate::{audit::record::Outcome, inspect::sql::Statement, memory::MemoryReservation, relay::path::Exchange};

/// What a name and its place in the table cost, beside the statement's text and its tables.
const COST_OF_NAME: usize = 1 << 10;
const COST_OF_TABLE: usize = 256;

#[derive(Default)]
pub(super) struct Pipeline {
    pending: VecDeque<Pending>,
    names: HashMap<Name, Arc<Prepared>>,
    /// The record of the statement that the server is answering.
    running: Option<Exchange>,
    /// The record of a statement that has run. If a `Sync` follows, its commit can still fail, as on a deferred key.
    uncommitted: Option<Exchange>,
    /// The server waits for the rows of a `COPY`.
    pub is_copying: bool,
    /// After an error in the extended protocol, the server ignores all messages up to the next `Sync`.
    pub is_skipping: bool,
}

/// A prepared statement, or a portal that was made from one.
pub(super) struct Prepared {
    pub text: Bytes,
    pub statement: Statement,
    /// For a portal that runs `EXECUTE`: the statement that had the name when the portal was judged.
    pub executed: Option<Arc<Prepared>>,
    _memory: MemoryReservation,
}

/// A message that has been sent.
pub(super) struct Pending {
    pub sent: Sent,
    /// What each of its statements does to the names, if it succeeds.
    pub changes: VecDeque<Option<NameChange>>,
    /// Set on the first message that a record covers.
    pub exchange: Option<Exchange>,
    /// For a stand-in: the error that the client gets in the place of the server's.
    pub refusal: Option<Bytes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sent {
    /// A simple query or a function call. `ReadyForQuery` ends its answer.
    Query,
    Sync,
    /// `Parse`, `Bind`, `Describe` or `Close`. One message answers it.
    Step,
    Execute,
    /// An `Execute` that starts a `COPY` or changes the names, so that what follows depends on its answer.
    DecidingExecute,
}

pub(super) enum NameChange {
    Define(Name, Arc<Prepared>),
    Forget(Name),
    ForgetStatements,
}

impl Prepared {
    /// `text` must be counted already.
    pub fn new(
        text: Bytes,
        statement: Statement,
        executed: Option<Arc<Self>>,
        mut memory: MemoryReservation,
    ) -> Result<Arc<Self>, Refusal> {
        memory.grow(COST_OF_NAME + statement.summary.tables.len() * COST_OF_TABLE)?;
        Ok(Arc::new(Self { text, statement, executed, _memory: memory }))
    }
}

impl Pending {
    pub fn new(sent: Sent) -> Self {
        Self { sent, changes: VecDeque::new(), exchange: None, refusal: None }
    }

    pub fn changing(sent: Sent, change: Option<NameChange>) -> Self {
        Self { changes: [change].into(), ..Self::new(sent) }
    }
}

impl Pipeline {
    pub fn unanswered(&self) -> usize {
        self.pending.len()
    }

    /// Whether the client's next message can be judged now.
    ///
    /// The server reports a changed setting only when it is ready for a query. So nothing follows a query or a `Sync`
    /// until that has been answered.
    pub fn is_clients_turn(&self) -> bool {
        self.is_copying || self.pending.back().is_none_or(|last| matches!(last.sent, Sent::Step | Sent::Execute))
    }

    /// What the name will stand for when the server gets to the next message.
    ///
    /// A change that is not confirmed yet counts: if it fails, the server skips that next message too.
    pub fn find(&self, wanted: &Name) -> Option<Arc<Prepared>> {
        for change in self.pending.iter().rev().flat_map(|pending| pending.changes.iter().flatten()) {
            match change {
                NameChange::Define(name, prepared) if name == wanted => return Some(prepared.clone()),
                NameChange::Forget(name) if name == wanted => return None,
                _ => {}
            }
        }
        self.names.get(wanted).cloned()
    }

    pub fn push(&mut self, pending: Pending) {
        self.is_skipping &= pending.sent != Sent::Sync;
        if self.is_skipping {
            return finish(pending.exchange, StatusCode::BAD_REQUEST);
        }
        self.pending.push_back(pending);
    }

    /// The record of the statement that the server is answering.
    pub fn running(&mut self) -> Option<&mut Exchange> {
        if let Some(next) = self.pending.front_mut().and_then(|first| first.exchange.take()) {
            finish(self.uncommitted.take(), StatusCode::OK);
            finish(self.running.replace(next), StatusCode::OK);
        }
        self.running.as_mut()
    }

    /// Follows a message of the server's, given the start of its body. It returns an error to send in its place.
    pub fn hear(&mut self, tag: u8, start: &[u8]) -> Option<Bytes> {
        let sent = self.pending.front()?.sent;
        // A notice or a setting's report may come before the verdict on a commit.
        if sent != Sent::Sync || matches!(tag, b'E' | b'Z') {
            let has_commit_failed = sent == Sent::Sync && tag == b'E';
            finish(self.uncommitted.take(), if has_commit_failed { StatusCode::BAD_REQUEST } else { StatusCode::OK });
        }
        match (tag, sent) {
            // ParseComplete, BindComplete, CloseComplete, RowDescription and NoData.
            (b'1' | b'2' | b'3' | b'T' | b'n', Sent::Step) => {
                let change = self.pending.pop_front()?.changes.pop_front()??;
                self.apply(change);
            }
            // CommandComplete, EmptyQueryResponse and PortalSuspended.
            (b'C' | b'I' | b's', Sent::Query) => self.complete_statement(start),
            (b'C' | b'I' | b's', Sent::Execute | Sent::DecidingExecute) => {
                self.complete_statement(start);
                self.pending.pop_front();
                self.uncommitted = self.running.take();
                // A cursor's client may now be idle for long, and its statement has not ended.
                if tag == b's' {
                    finish(self.uncommitted.take(), StatusCode::OK);
                }
            }
            (b'G', _) => self.is_copying = true,
            (b'E', sent) => return self.fail(sent, start),
            (b'Z', Sent::Query | Sent::Sync) => {
                self.pending.pop_front();
                finish(self.running.take(), StatusCode::OK);
                // No portal outlives its transaction.
                if start == b"I" {
                    self.names.retain(|name, _| matches!(name, Name::Statement(_)));
                }
            }
            _ => {}
        }
        None
    }

    /// Has the client get `error` for the `COPY` that is under way, whose failure the server is about to report.
    pub fn refuse_copy(&mut self, error: Bytes) {
        if std::mem::take(&mut self.is_copying)
            && let Some(copy) = self.pending.front_mut()
        {
            copy.refusal = Some(error);
        }
    }

    /// The records of the statements that are not answered yet.
    pub fn take_exchanges(&mut self) -> Vec<Exchange> {
        finish(self.uncommitted.take(), StatusCode::OK);
        let pending = self.pending.iter_mut().filter_map(|pending| pending.exchange.take());
        self.running.take().into_iter().chain(pending).collect()
    }

    fn complete_statement(&mut self, command: &[u8]) {
        match self.pending.front_mut().and_then(|first| first.changes.pop_front()).flatten() {
            // SQL can close a portal and give its name to a cursor, so the server must say that it ran a PREPARE.
            Some(NameChange::Define(..)) if command != b"PREPARE\0" => {}
            Some(change) => self.apply(change),
            None => {}
        }
    }

    fn apply(&mut self, change: NameChange) {
        match change {
            NameChange::Define(name, prepared) => drop(self.names.insert(name, prepared)),
            NameChange::Forget(name) => drop(self.names.remove(&name)),
            NameChange::ForgetStatements => {
                self.names.retain(|name, _| !matches!(name, Name::Statement(name) if !name.is_empty()));
            }
        }
    }

    fn fail(&mut self, sent: Sent, error: &[u8]) -> Option<Bytes> {
        self.is_copying = false;
        finish(self.running.take(), StatusCode::BAD_REQUEST);
        let refusal = self.pending.front_mut()?.refusal.take();
        if !matches!(sent, Sent::Query | Sent::Sync) {
            let sync = self.pending.iter().position(|pending| pending.sent == Sent::Sync);
            self.is_skipping = sync.is_none();
            for skipped in self.pending.drain(..sync.unwrap_or(self.pending.len())) {
                finish(skipped.exchange, StatusCode::BAD_REQUEST);
            }
        }
        // An error that ends the connection is the server's own.
        refusal.filter(|_| !matches!(wire::error_field(error, b'V'), Some(b"FATAL" | b"PANIC")))
    }
}

/// A record's status is 200 for a statement that succeeded, and 400 for one that the server failed or skipped.
fn finish(exchange: Option<Exchange>, status: StatusCode) {
    if let Some(mut exchange) = exchange {
        exchange.status = Some(status);
        exchange.outcome = Some(Outcome::Complete);
    }
}
