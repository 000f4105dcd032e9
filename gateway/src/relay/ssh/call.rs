//! A request of an SSH client, as the request path sees it.

use http::{Method, Uri};
use keyweir_broker::{inject::Use, placeholder::Placeholder};
use keyweir_config::{
    path::Path,
    policy::{ApprovedPermit, Permit, Provider, Target},
    refusal::{Reason, Refusal},
    schema::Mode,
};

use crate::{
    inspect::{
        protocol::git::Push,
        ssh::{self, Request, Verdict},
        usage::Demand,
    },
    relay::path::{Call, Context, Permitted, Report, RequestLine},
    session::{ActiveConfig, Session, approvals::Content},
    upstream::{Checked, Reach},
};

/// Stands for the refs of a push, in records and in `ask` rules.
const PUSH_PATH: &str = "/push";

/// A command, a shell, a subsystem or a forward.
///
/// A push is two calls, as it is over HTTPS: its command, and then the refs that it would change.
pub struct SshCall {
    target: Target,
    pub(super) request: Request,
    pub(super) wants_terminal: bool,
    /// The commands of a push, and their bytes as text.
    push: Option<(Push, String)>,
    /// What a person has approved for the forward that this connection has come through.
    pub(super) approved_scope: Option<String>,
    /// What the inspection has found.
    pub(super) verdict: Verdict,
    /// The origin's addresses, once they have been checked.
    pub(super) checked: Option<Checked>,
}

impl SshCall {
    pub fn new(target: Target, request: Request) -> Self {
        Self {
            target,
            request,
            wants_terminal: false,
            push: None,
            approved_scope: None,
            verdict: Verdict::default(),
            checked: None,
        }
    }

    /// The call for the refs of the push that this call has started. `sent` is what `push` was read from.
    pub(super) fn for_push(&self, push: Push, sent: &[u8]) -> Self {
        let text = String::from_utf8_lossy(sent).replace('\0', " ");
        Self { push: Some((push, text)), ..Self::new(self.target.clone(), self.request.clone()) }
    }
}

impl Call for SshCall {
    fn line(&self) -> RequestLine {
        let method = Mode::Ssh.login_method().and_then(|name| name.parse::<Method>().ok()).unwrap_or_default();
        RequestLine { method, uri: Uri::from_static(if self.push.is_some() { PUSH_PATH } else { self.request.path() }) }
    }

    fn target(&self) -> Result<Target, Refusal> {
        Ok(self.target.clone())
    }

    fn mode(&self) -> Mode {
        Mode::Ssh
    }

    fn is_meant_for(&self, provider: &Provider, _: Option<&Placeholder>, _: &Path<'_>) -> bool {
        provider.rules.mode == Mode::Ssh
    }

    fn credential(&mut self, _: Context<'_>, _: &Permit, _: &Path<'_>) -> Result<Use, Refusal> {
        Ok(Use::Token)
    }

    async fn inspect(
        &mut self,
        context: Context<'_>,
        request: &Permitted<'_>,
        report: &mut Report,
    ) -> Result<Option<Demand>, Refusal> {
        let provider = request.permit.provider();
        self.verdict = ssh::check(provider, &self.request, context.has_warn(), &mut report.notes)?;
        if self.wants_terminal {
            ssh::check_terminal(provider)?;
        }
        if self.verdict.is_unlisted {
            report.warning = Some(Reason::CommandNotAllowed);
        }
        if let Some((push, _)) = &self.push {
            report.notes.subject.refs = push.updates.iter().map(|(name, _)| name.clone()).collect();
            provider.check_layers(|layer| push.check(layer))?;
            // `ask_commands` has had its answer when the command started.
            self.verdict.scope_to_approve = None;
        }
        Ok(None)
    }

    fn scope_to_approve(&self) -> Option<String> {
        self.verdict.scope_to_approve.clone()
    }

    fn approved_scope(&self) -> Option<&str> {
        self.approved_scope.as_deref()
    }

    async fn hold_content(&mut self, context: Context<'_>) -> Result<Content, Refusal> {
        let text = match &self.push {
            Some((_, commands)) => format!("{}\n{commands}", self.request.text()),
            None => self.request.text(),
        };
        let body = context.buffer_memory().count(text.into())?;
        Ok(Content { content_type: Some("text/plain".into()), body, ..Content::default() })
    }

    async fn route(
        &mut self,
        session: &Session,
        active: &ActiveConfig,
        permit: &ApprovedPermit,
    ) -> Result<(), Refusal> {
        let reach = Reach::Workload(permit.provider(), &session.lookups);
        self.checked = Some(active.upstream.dialler.check(&self.target.host, self.target.port, reach).await?);
        Ok(())
    }
}
