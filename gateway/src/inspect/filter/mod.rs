//! Takes out of a request's body whatever would make the provider reach outside.
//!
//! It does no I/O, so `explain` and the request path share it.

mod cost;
mod dependents;
mod edits;
mod event;
mod judge;
mod object;
mod scan;
mod string;
mod walk;

use keyweir_config::{
    dialect::{Dialect, ShapeId},
    glob::any_matches,
    policy::Provider,
    refusal::{Reason, Refusal},
    schema::ServerTools,
};

pub use self::{edits::Edits, event::Event};
use self::{judge::Judge, walk::Walk};
use crate::{inspect::usage::Demand, text::label};

/// For the lists that reach the audit log.
const MAX_LABELS: usize = 64;

#[derive(Clone, Copy)]
pub struct Filter<'a> {
    pub provider: &'a Provider,
    pub dialect: &'a Dialect,
    pub shape: ShapeId,
    pub depth: u16,
    /// Whether the request is read for its cost, and the provider is asked to report usage.
    pub metered: bool,
}

#[derive(Debug, Default)]
pub struct Findings {
    /// Tool types and field names; `tool:NAME` for a client's tool.
    pub stripped: Vec<String>,
    pub stripped_server_tool: bool,
    /// The models that the body names and, if it is `metered`, what else decides its cost.
    pub demand: Demand,
}

impl Filter<'_> {
    /// There are no edits if the body can go as it is.
    pub fn find_edits(&self, body: &[u8]) -> Result<(Option<Edits>, Findings), Refusal> {
        let text =
            simdutf8::basic::from_utf8(body).map_err(|_| Reason::UnreadableBody.refuse("the body is not UTF-8"))?;
        let pass = |judge| {
            let mut walk = Walk::new(text, self.dialect, self.depth, judge);
            walk.run(self.shape).map(|()| walk)
        };
        let mut walk = pass(Judge::new(self.provider, self.metered))?;
        if let Some(judge) = walk.judge.for_second_pass() {
            walk = pass(judge)?;
        }
        let mut findings = std::mem::take(&mut walk.judge.findings);
        findings.demand.input_bytes = body.len() as u64;
        if findings.stripped_server_tool && self.provider.rules.server_tools == ServerTools::Refuse {
            return Err(findings.refusal(self.provider, "server_tools"));
        }
        Ok((walk.into_edits(), findings))
    }

    /// Like [`Self::find_edits`], but returns a changed copy of the body in place of the edits.
    pub fn apply(&self, body: &[u8]) -> Result<(Option<Vec<u8>>, Findings), Refusal> {
        let (edits, findings) = self.find_edits(body)?;
        Ok((edits.map(|edits| edits.apply(body.to_vec())), findings))
    }
}

impl Findings {
    /// Refuses a model that searches by itself, or that `models` leaves out.
    pub fn note_model(&mut self, provider: &Provider, model: &str) -> Result<(), Refusal> {
        let Provider { name, rules, dialect, .. } = provider;
        let shown = label(model);
        let mut searching = dialect.iter().flat_map(|dialect| &dialect.rules.searching_models);
        if searching.any(|pattern| pattern.matches_ignoring_case(model.trim()))
            && !any_matches(&rules.keep_tools, model)
        {
            let message = format!("the model `{shown}` can reach outside by itself, so `{name}` refuses it");
            return Err(Reason::ServerTool.refuse(message).by_rule("searching_models"));
        }
        // Gemini's bodies say `models/NAME`.
        let bare = model.strip_prefix("models/").unwrap_or(model);
        provider.check_layers(|layer| {
            if layer.rules.models.as_ref().is_some_and(|allowed| !any_matches(allowed, bare)) {
                let message = format!("the model `{shown}` is not among the `models` of `{name}`");
                return Err(Reason::ModelNotAllowed.refuse(message).by_rule("models"));
            }
            Ok(())
        })?;
        self.demand.models.retain(|known| known != bare);
        if self.demand.models.len() >= MAX_LABELS || bare.len() > 2048 {
            return Err(Reason::TooLarge.refuse("the request names too many models, or too long a one"));
        }
        self.demand.models.push(bare.into());
        Ok(())
    }

    /// With no model named, a provider may pick one that `models` leaves out.
    pub fn demand_model(&self, provider: &Provider) -> Result<(), Refusal> {
        if provider.rules.models.is_some() && self.demand.models.is_empty() {
            let message = format!("the request names no model, and `{}` allows only its `models`", provider.name);
            return Err(Reason::ModelNotAllowed.refuse(message).by_rule("models"));
        }
        Ok(())
    }

    pub fn note_stripped(&mut self, what: &str, is_server_side: bool) {
        self.stripped_server_tool |= is_server_side;
        let what = label(what);
        if self.stripped.len() < MAX_LABELS && !self.stripped.iter().any(|known| known == what) {
            self.stripped.push(what.into());
        }
    }

    /// For a request that is refused where another would be stripped.
    pub fn refusal(&self, provider: &Provider, rule: &str) -> Refusal {
        let (tools, name) = (self.stripped.join(", "), &provider.name);
        Reason::ServerTool
            .refuse(format!("`{name}` does not allow server-side tools, and this request needs {tools}"))
            .by_rule(rule)
    }
}
