//! A WebSocket message to a model, as the request path sees it.

use std::sync::atomic::Ordering::Relaxed;

use keyweir_broker::placeholder::Placeholder;
use keyweir_config::{
    path::Path,
    policy::{Provider, Target},
    refusal::{Reason, Refusal},
};
use serde_json::json;
use tokio_tungstenite::tungstenite::Message;

use super::Socket;
use crate::{
    capture::MessageLog,
    inspect::{
        filter::{Event, Filter},
        usage::Demand,
    },
    relay::{
        path::{Call, Cleared, Context, Permitted, Report, RequestLine},
        refuse,
    },
    session::approvals::Content,
};

/// One message. It has the method and the path of the request that opened its socket.
pub(super) struct MessageCall<'a> {
    socket: &'a Socket,
    message: Message,
    /// Set if the message begins a reply.
    starts: Option<Start>,
}

struct Start {
    lane: String,
    demand: Demand,
}

impl<'a> MessageCall<'a> {
    pub fn new(socket: &'a Socket, message: Message) -> Self {
        Self { socket, message, starts: None }
    }

    /// Returns the message as it leaves, and has the socket watch for its reply. `log` captures that reply.
    pub fn send(self, Cleared { exchange, .. }: Cleared, log: Option<MessageLog>) -> Message {
        exchange.progress.bytes.store(self.message.len() as u64, Relaxed);
        let mut turns = self.socket.turns.lock();
        match self.starts {
            Some(Start { lane, demand }) => turns.start(lane, demand, exchange, log),
            None => turns.interject(exchange),
        }
        self.message
    }

    /// The event that tells the client of a refusal, in the provider's own form.
    pub fn error_event(&self, refusal: &Refusal, id: &str) -> Message {
        let form = self.socket.opening.permit.dialect().map(|dialect| dialect.rules.errors);
        let mut error = refuse::body(refusal, id, form);
        error["type"] = "error".into();
        error["status"] = refusal.status().as_u16().into();
        if let Some(wait) = refusal.retry_after {
            error["headers"] = json!({ "retry-after": wait.as_millis().div_ceil(1000).to_string() });
        }
        // A client that uses lanes waits for the answer in its own.
        if let Some(rules) = self.socket.rules()
            && let Some(key) = &rules.lane
        {
            let lane = Event::read(self.message.to_text().unwrap_or_default(), rules).lane;
            if !lane.is_empty() {
                error[key] = lane.into();
            }
        }
        Message::text(error.to_string())
    }
}

impl Call for MessageCall<'_> {
    fn line(&self) -> RequestLine {
        self.socket.opening.line.clone()
    }

    fn target(&self) -> Result<Target, Refusal> {
        Ok(self.socket.target().clone())
    }

    fn is_meant_for(&self, provider: &Provider, _: Option<&Placeholder>, _: &Path<'_>) -> bool {
        provider.name == self.socket.opening.permit.provider().name
    }

    async fn inspect(
        &mut self,
        context: Context<'_>,
        request: &Permitted<'_>,
        report: &mut Report,
    ) -> Result<Option<Demand>, Refusal> {
        let unreadable = || Reason::UnreadableBody.refuse("this WebSocket takes JSON in text messages");
        let (provider, dialect) = (request.permit.provider(), request.permit.dialect().ok_or_else(unreadable)?);
        let (shape, rules) = dialect.socket(&request.parsed.path).ok_or_else(unreadable)?;
        let Message::Text(text) = &mut self.message else { return Err(unreadable()) };
        let metered = context.needs_usage()?;
        let filter = Filter { provider, dialect, shape, depth: context.config.limits.json_depth, metered };
        let (rewritten, findings) = context.work_on(text.len(), || filter.apply(text.as_bytes())).await?;
        if let Some(rewritten) = rewritten {
            *text = context.body_memory().count(rewritten.into())?.try_into().map_err(|_| unreadable())?;
        }
        let Event { kind, lane, .. } = Event::read(text, rules);
        let demand = if rules.starts.contains(&kind) {
            findings.demand_model(provider)?;
            self.socket.turns.lock().make_room(&lane);
            self.starts = Some(Start { lane, demand: findings.demand.clone() });
            Some(findings.demand)
        } else if rules.continues.contains(&kind) {
            // It may cause another reply like the last, which has that one as its input.
            let last = self.socket.turns.lock().last_demand.clone();
            Some(Demand { input_bytes: findings.demand.input_bytes, uses_stored_input: true, ..last })
        } else {
            None
        };
        report.stripped = findings.stripped;
        Ok(demand)
    }

    fn approved_scope(&self) -> Option<&str> {
        self.socket.opening.permit.approval_scope()
    }

    async fn hold_content(&mut self, _: Context<'_>) -> Result<Content, Refusal> {
        let query = self.socket.opening.line.uri.query().map(Into::into);
        Ok(Content { query, body: self.message.clone().into_data(), ..Content::default() })
    }
}
