//! A call that is on record, from its leaving to the end of its reply.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use http::StatusCode;
use keyweir_config::{
    policy::Provider,
    refusal::{Reason, Refusal},
};
use tokio::sync::OwnedSemaphorePermit;

use super::Report;
use crate::{
    audit::record::{self, Outcome},
    inspect::usage::Reading,
    session::{Session, budget::BudgetCharge},
    store::Money,
    upstream::Progress,
};

/// Collects how a call went. When it is dropped, it charges the budgets and queues the `response` record, so a call
/// that is cancelled has both too. Neither waits for a disk.
pub struct Exchange {
    pub session: Arc<Session>,
    pub progress: Arc<Progress>,
    /// The status that the workload got.
    pub status: Option<StatusCode>,
    /// The status with which an SSH command has ended.
    pub exit_status: Option<u32>,
    /// `None` while the call is under way. If it is still so at the end, the call was cut short.
    pub outcome: Option<Outcome>,
    pub bytes_down: u64,
    /// What the reply has told of its cost.
    pub reading: Reading,
    pub charge: Option<BudgetCharge>,
    /// Whether the provider may have worked on it, even if its status is an error's.
    pub ran_before_error: bool,
    /// What has been charged for it. `None` if nothing has, or if there is no price.
    cost: Option<Money>,
    id: String,
    provider: Option<Arc<Provider>>,
    started: Instant,
    /// The model that the request names.
    model: Option<String>,
    failure: Option<Box<Refusal>>,
    _slot: Option<OwnedSemaphorePermit>,
}

impl Exchange {
    pub(super) fn new(
        session: Arc<Session>,
        report: &Report,
        model: Option<String>,
        charge: Option<BudgetCharge>,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self {
            session,
            progress: Arc::default(),
            status: None,
            exit_status: None,
            outcome: None,
            bytes_down: 0,
            reading: Reading::default(),
            charge,
            ran_before_error: false,
            cost: None,
            id: report.id.clone(),
            provider: report.provider.clone(),
            started: Instant::now(),
            model,
            failure: None,
            _slot: slot,
        }
    }

    /// Notes that the workload is sent `refusal` in place of the origin's reply.
    pub fn fail(&mut self, refusal: &Refusal) {
        if self.progress.broken.load(Relaxed) {
            // The origin's connection failed only because the workload broke off its body, and it gets no status.
            return;
        }
        let of_origin = self.status.replace(refusal.status());
        self.ran_before_error |= of_origin.is_some_and(|status| status.is_success());
        self.cut(refusal);
    }

    /// Notes why the reply ends early.
    pub fn cut(&mut self, refusal: &Refusal) {
        let is_own_doing = matches!(
            refusal.reason,
            Reason::AuditUnavailable
                | Reason::CredentialUnavailable
                | Reason::RateLimited
                | Reason::TooLarge
                | Reason::SecretInRequest
                | Reason::UnreadableBody
        );
        self.outcome = Some(if is_own_doing { Outcome::Refused } else { Outcome::UpstreamFailed });
        self.failure = Some(Box::new(refusal.clone()));
    }

    /// Adds to the cost in its record.
    pub fn add_cost(&mut self, cost: Option<Money>) {
        if let Some(Money(more)) = cost {
            let total = self.cost.get_or_insert_default();
            total.0 = total.0.saturating_add(more);
        }
    }

    /// Whether the provider may bill for the call. It does not for one that never left, or that it answered with an
    /// error.
    fn may_have_run(&self) -> bool {
        let was_sent = self.progress.bytes.load(Relaxed) > 0 && !self.progress.turned_away.load(Relaxed);
        let was_accepted = self.status.map_or(was_sent, |status| status.is_success());
        was_accepted || self.ran_before_error || self.reading.usage.is_some()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let outcome = self.outcome.unwrap_or_else(|| self.session.outcome_of_cut());
        if let Some(charge) = self.charge.take().filter(|_| self.may_have_run()) {
            self.add_cost(charge.settle(&self.reading, outcome == Outcome::Complete));
        }
        let model = self.reading.model.as_deref().or(self.model.as_deref()).map(|model| self.session.redact(model));
        let detail = self.failure.as_ref().map(|failure| self.session.redact(&failure.message));
        self.session.note(&record::Response {
            id: &self.id,
            provider: self.provider.as_ref().map(|provider| provider.name.as_str()),
            status: self.status.map(|status| status.as_u16()),
            exit_status: self.exit_status,
            outcome,
            bytes_up: self.progress.bytes.load(Relaxed),
            bytes_down: self.bytes_down,
            duration_ms: self.started.elapsed().as_millis() as u64,
            model: model.as_deref(),
            usage: self.reading.usage,
            cost: self.cost.map(Money::as_units),
            reason: self.failure.as_ref().map(|failure| failure.reason.as_str()),
            detail: detail.as_deref(),
        });
    }
}
