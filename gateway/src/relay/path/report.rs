//! What is known of a call so far, and the `request` record that is made from it.

use std::{borrow::Cow, sync::Arc};

use http::Method;
use keyweir_broker::inject::Use;
use keyweir_config::{
    policy::{Permit, Provider, Target},
    refusal::{Reason, Refusal},
};

use super::RequestLine;
use crate::{
    audit::{
        Ticket,
        record::{self, Decision, Outcome},
    },
    inspect::{
        advice::{self, Hints, Refused, Situation},
        protocol::Notes,
        tokens,
    },
    session::Session,
};

const MAX_TEXT_LENGTH: usize = 2048;
const MAX_METHOD_LENGTH: usize = 16;

/// Each stage adds what it learns, so that a refusal at any stage has a full record.
#[derive(Default)]
pub struct Report {
    /// The id in the audit log, and in a refusal.
    pub id: String,
    pub method: Method,
    pub path: String,
    pub target: Option<Target>,
    pub provider: Option<Arc<Provider>>,
    pub permit: Option<Permit>,
    pub credential: Use,
    /// The tools and fields that were taken out.
    pub stripped: Vec<String>,
    /// For a WebSocket message: the id of the request that opened its socket.
    pub socket: Option<String>,
    /// Under `--warn`: why it would have been refused.
    pub warning: Option<Reason>,
    /// Under `[leaks] action = "warn"`: the refusal that it would have got.
    pub leak: Option<Box<Refusal>>,
    pub notes: Notes,
    pub hints: Hints,
    /// Keys of the workload's own, which no record may hold.
    pub masked: Vec<String>,
    /// When its capture expires, if it is captured.
    pub captured_until: Option<String>,
    state: State,
}

#[derive(Default)]
enum State {
    /// Nothing outside the gateway can know of the call yet.
    #[default]
    Unseen,
    /// It must get a record in this session, even if its client leaves.
    Owed(Arc<Session>),
    Recorded,
}

impl Report {
    pub fn new(session: &Session, line: &RequestLine) -> Self {
        let mut report = Self::unrecorded(line);
        report.id = session.gateway.audit.new_id();
        report
    }

    /// For a call that is only judged.
    pub fn unrecorded(line: &RequestLine) -> Self {
        let mut report = Self::default();
        report.method = line.method.clone();
        report.path = line.uri.path().into();
        report
    }

    /// For another record about the same call. It has no id until [`Self::reopen`].
    pub(super) fn of_same_call(&self) -> Self {
        let mut report = Self::default();
        report.method = self.method.clone();
        report.path.clone_from(&self.path);
        report.target.clone_from(&self.target);
        report.provider.clone_from(&self.provider);
        report.masked.clone_from(&self.masked);
        report.socket.clone_from(&self.socket);
        report
    }

    /// Gives the call a new id, for the refusal of a reply whose request is already on record as allowed.
    pub fn reopen(&mut self, session: &Session) {
        self.id = session.gateway.audit.new_id();
        self.captured_until = None;
        self.state = State::Unseen;
    }

    /// Records a refusal, and returns it. If the record cannot be written, the call is refused for that instead.
    pub async fn deny(&mut self, session: &Session, mut refusal: Refusal) -> Refusal {
        tracing::debug!(reason = refusal.reason.as_str(), "refused");
        refusal.message = session.mask_leaks(&self.mask(&refusal.message)).into_owned();
        let is_recorded = matches!(std::mem::replace(&mut self.state, State::Recorded), State::Recorded);
        if is_recorded || session.absorb_refusal(refusal.reason.as_str()) {
            return refusal;
        }
        let recorded = async { session.gateway.audit.commit(self.stage(session, Some(&refusal))?).await };
        recorded.await.err().unwrap_or(refusal)
    }

    /// `text` without the keys in [`Self::masked`].
    pub fn mask<'a>(&self, text: &'a str) -> Cow<'a, str> {
        self.masked.iter().fold(text.into(), |text, key| text.replace(key, "[credential]").into())
    }

    /// What the operator could change to let the call through. `path` is the one that may be shown.
    pub fn remedy(&self, situation: Situation<'_>, refusal: &Refusal, path: &str) -> Option<String> {
        let refused = Refused {
            refusal,
            provider: self.provider.as_deref(),
            method: &self.method,
            target: self.target.as_ref()?,
            path,
            subject: &self.notes.subject,
            hints: &self.hints,
        };
        Some(advice::for_request(situation, &refused)?.to_string())
    }

    pub(super) fn owe_record(&mut self, session: &Arc<Session>) {
        self.state = State::Owed(session.clone());
    }

    /// Queues the record of an allowed call.
    pub(super) fn allow(&mut self, session: &Session) -> Result<Ticket, Refusal> {
        self.state = State::Recorded;
        self.stage(session, None)
    }

    /// Queues the call's record.
    pub(super) fn stage(&self, session: &Session, refusal: Option<&Refusal>) -> Result<Ticket, Refusal> {
        let host = self.target.as_ref().map(|target| target.host.as_text()).unwrap_or_default();
        let masked_path = self.mask(&self.path);
        let (host, path) = (session.redact(&host), session.redact(&masked_path));
        let detail = refusal.or(self.leak.as_deref()).map(|refusal| session.redact(&refusal.message));
        let stripped: Vec<String> = self.stripped.iter().map(|label| session.redact(label).into()).collect();
        let (decision, reason, rule) = match (refusal, &self.leak, self.warning) {
            (Some(refusal), ..) => (Decision::Deny, Some(refusal.reason), refusal.rule.as_deref()),
            (None, Some(leak), _) => (Decision::Warn, Some(leak.reason), leak.rule.as_deref()),
            (None, None, Some(reason)) => (Decision::Warn, Some(reason), None),
            (None, None, None) => (Decision::Allow, None, self.permit.as_ref().and_then(Permit::rule)),
        };
        // A rule for a webhook holds its token.
        let rule = rule.map(tokens::mask);
        let warning = self.warning.map(|reason| reason.refuse(""));
        let remedy = refusal.or(warning.as_ref()).and_then(|refusal| self.recorded_remedy(session, refusal, &path));
        let provider = self.provider.as_ref().map(|provider| provider.name.as_str());
        let credential = match self.credential {
            _ if refusal.is_some() => None,
            Use::Nothing => None,
            Use::Own => Some("own"),
            Use::Token | Use::Signature => provider,
        };
        let method = session.mask_leaks(self.method.as_str());
        let record = record::Request {
            id: &self.id,
            decision,
            reason: reason.map(Reason::as_str),
            provider,
            rule: rule.as_deref(),
            method: &method[..method.len().min(MAX_METHOD_LENGTH)],
            host: &host,
            port: self.target.as_ref().map_or(0, |target| target.port),
            tls: self.target.as_ref().is_some_and(|target| target.tls),
            path: shortened(&path),
            credential,
            stripped: &stripped,
            subject: self.notes.subject.cleaned(|text| shortened(&session.redact(text)).into()),
            detail: detail.as_deref().map(shortened),
            remedy: remedy.as_deref().map(shortened),
            socket: self.socket.as_deref(),
            captured_until: self.captured_until.as_deref(),
        };
        session.gateway.audit.stage(Some(&session.tag), &record)
    }

    fn recorded_remedy(&self, session: &Session, refusal: &Refusal, path: &str) -> Option<String> {
        let active = session.gateway.active();
        let situation = Situation { config: &active.config, profile: session.profile(&active).ok()? };
        Some(session.redact(&self.remedy(situation, refusal, path)?).into_owned())
    }
}

/// Queues the record of a call that was cancelled after the outside could know of it.
impl Drop for Report {
    fn drop(&mut self) {
        let State::Owed(session) = &self.state else { return };
        let refusal = match session.outcome_of_cut() {
            Outcome::ClientClosed => Reason::ClientClosed.refuse("the client left before the request was sent"),
            Outcome::StoreUnavailable => Reason::StoreUnavailable.refuse("`[store] grace` ran out before it was sent"),
            _ => Reason::SessionEnded.refuse("the session ended before the request was sent"),
        };
        if !session.absorb_refusal(refusal.reason.as_str()) {
            // A record that cannot be written is counted as lost.
            let _ = self.stage(session, Some(&refusal));
        }
    }
}

fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_LENGTH)]
}
