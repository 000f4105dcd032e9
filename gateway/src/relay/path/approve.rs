//! Stage 5: waits for a person, where a rule asks for one.
//!
//! This comes before the origin's name is looked up, because a lookup is already a way out. It comes after the
//! inspection, and no later stage changes a body, so the person sees the body that is sent.

use std::sync::Arc;

use keyweir_broker::inject::Use;
use keyweir_config::{policy::ApprovedPermit, refusal::Refusal};
use tokio::sync::OwnedSemaphorePermit;

use super::{Call, Context, Parsed, Permitted, Report, Searched, permit::check_unchanged};
use crate::{
    inspect::{leaks::Search, usage::Demand},
    session::{
        ActiveConfig, Session,
        approvals::{self, Content, Question},
    },
};

/// A call that nobody needs to be asked about any more.
pub struct Approved<'a> {
    pub parsed: Parsed<'a>,
    pub permit: ApprovedPermit,
    pub credential: Use,
    pub demand: Option<Demand>,
    pub slot: Option<OwnedSemaphorePermit>,
    _proof: (),
}

pub(super) async fn approve<'a>(
    session: &Arc<Session>,
    active: &Arc<ActiveConfig>,
    searched: Searched<'a>,
    call: &mut impl Call,
    report: &mut Report,
) -> Result<Approved<'a>, Refusal> {
    let Searched { request: Permitted { parsed, permit, credential, slot, .. }, demand, .. } = searched;
    let permit = match permit.approve_if_unasked() {
        Ok(permit) => permit,
        Err(pending) => {
            let (mode, target, path) = (call.mode(), &parsed.target, report.mask(&report.path));
            let url = if mode.is_login() {
                format!("{}://{}:{}{path}", mode.as_str(), target.host, target.port)
            } else {
                format!("{target}{path}")
            };
            let is_settled = call.approved_scope() == Some(pending.scope());
            let question = Question { id: &report.id, method: parsed.method.as_str(), url: &url, is_settled };
            let content = async { content_to_show(Context::of_session(session, active), call).await };
            Box::pin(approvals::ask(session, &active.config.limits, question, content, pending)).await?
        }
    };
    check_unchanged(session, active, &parsed, &permit, call)?;
    Ok(Approved { parsed, permit, credential, demand, slot, _proof: () })
}

/// The call's content without what `[leaks]` looks for, which a warning or an `allow` may have let through.
async fn content_to_show(context: Context<'_>, call: &mut impl Call) -> Result<Content, Refusal> {
    let mut content = call.hold_content(context).await?;
    if let Some(search) = context.workload().and_then(|(session, active)| session.leak_search(active, None)) {
        content.content_type = content.content_type.map(|kind| search.mask_text(&kind).into());
        let size = Search::size_of_masking(&content.body, &content.encoding);
        if let Some(masked) = context.work_on(size, || search.mask_body(&content.body, &content.encoding, false)).await
        {
            content.body = context.body_memory().count(masked.into())?;
        }
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use keyweir_config::refusal::Reason;

    use super::super::fixture::*;
    use crate::session::approvals::Answer;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_call_waits_for_its_answer_and_is_not_routed_before() {
        let fixture = Fixture::new(SITE).await;
        for (answer, expected) in [(Answer::Deny, Err(Reason::NotApproved)), (Answer::Once, Ok(()))] {
            let mut call = TestCall::new("DELETE site.test/a");
            let (verdict, ()) = tokio::join!(fixture.verdict(&mut call), fixture.answer(answer, || ()));
            assert_eq!((verdict, call.was_routed), (expected, expected.is_ok()));
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn an_approval_does_not_outlast_a_change_of_the_rules() {
        let fixture = Fixture::new(SITE).await;
        let mut call = TestCall::new("DELETE site.test/a");
        let reload = || fixture.reload(&format!("{SITE}deny = ['DELETE /a']"));
        let (verdict, ()) = tokio::join!(fixture.verdict(&mut call), fixture.answer(Answer::Once, reload));
        assert_eq!((verdict, call.was_routed), (Err(Reason::EndpointNotAllowed), false));
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_connection_that_was_approved_is_not_asked_about_again() {
        let fixture = Fixture::new(SITE).await;
        let mut call =
            TestCall { approved_scope: Some("\"DELETE /**\" of `site`"), ..TestCall::new("DELETE site.test/a") };
        assert_eq!(fixture.verdict(&mut call).await, Ok(()));
    }
}
