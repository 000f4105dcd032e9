//! The request path: every check between a workload and an origin, in order.
//!
//! An HTTP request, a WebSocket message, an SQL statement, an SSH command and `keyweir explain` all pass these stages.
//! Each stage takes the value that only the stage before it can make, so the compiler holds the order. A stage that
//! objects returns a [`Refusal`].
//!
//! A new check goes into the stage that has what it needs, or between two stages as a stage of its own. If it is about
//! what only one protocol has, it goes into that protocol's [`Call`]: headers into [`Call::credential`], and the body
//! into [`Call::inspect`]. A stage that needs the body of any protocol gets it from [`Call::hold_content`]. One that changes
//! a body goes before `leaks`, which must see what leaves.
//!
//! A call may wait in `approve`, `prepare` and `reserve`. If a reload came meanwhile, `approve` and `record` ask the
//! rules again.

// Each stage's result has a private `_proof` field, so that only its own stage can make one.
#![expect(clippy::manual_non_exhaustive, reason = "`non_exhaustive` would bind other crates only")]

mod approve;
mod call;
mod context;
mod exchange;
#[cfg(test)]
mod fixture;
mod inspect;
mod leak_watch;
mod leaks;
mod parse;
mod permit;
mod prepare;
mod record;
mod report;
mod reserve;

use std::{pin::pin, sync::Arc};

use keyweir_config::refusal::Refusal;
use tracing::Instrument;

use self::{
    approve::approve,
    inspect::inspect,
    leaks::search_for_leaks,
    parse::parse,
    permit::{count_rate_in_fleet, permit},
    prepare::prepare,
    record::record,
    reserve::reserve,
};
pub use self::{
    call::{Call, RequestLine},
    context::Context,
    exchange::Exchange,
    inspect::Inspected,
    leak_watch::LeakWatch,
    leaks::Searched,
    parse::Parsed,
    permit::{Permitted, decide_again, scope_of_host},
    prepare::credential_unavailable,
    record::Cleared,
    report::Report,
};
use crate::session::{ActiveConfig, Session};

/// The stages that only judge. They send the origin nothing and record nothing, so `explain` runs these alone.
pub async fn judge<'a>(
    context: Context<'_>,
    line: &'a RequestLine,
    call: &mut impl Call,
    report: &mut Report,
) -> Result<Searched<'a>, Refusal> {
    let request = parse(context, line, call, report)?; // one host, one path
    let request = permit(context, request, call, report)?; // host, method, path, credential, rate
    count_rate_in_fleet(context, &request).await?;
    let request = inspect(context, request, call, report).await?; // the body: dialect, git, registries, MCP
    search_for_leaks(context, request, line, call, report).await // secrets, in any part
}

/// All the stages. With the result, and only with it, the protocol can put the secret in and send.
async fn clear(
    session: &Arc<Session>,
    active: &Arc<ActiveConfig>,
    call: &mut impl Call,
    report: &mut Report,
) -> Result<Cleared, Refusal> {
    let line = call.line();
    // This comes first, so that the record of a refusal at any stage is masked by the latest values.
    active.refresh_leaks().await;
    let request = judge(Context::of_session(session, active), &line, call, report).await?;
    let request = approve(session, active, request, call, report).await?; // a person, where a rule asks
    let request = prepare(session, active, request, call, report).await?; // the origin's address, a lease
    let request = reserve(session, active, request).await?; // the largest cost, from each budget
    record(session, active, request, call, report).await // no record, no request
}

/// Takes a call through the request path. Whichever way it ends, it is in the audit log.
pub async fn admit(
    session: &Arc<Session>,
    active: &Arc<ActiveConfig>,
    call: &mut impl Call,
    report: &mut Report,
) -> Result<Cleared, Refusal> {
    let span = tracing::debug_span!("request", id = report.id, session = session.name());
    // Pinned, since `instrument` would copy all of its kilobytes.
    let admitted = pin!(async {
        match clear(session, active, call, report).await {
            Ok(cleared) => Ok(cleared),
            Err(refusal) => Err(report.deny(session, refusal).await),
        }
    });
    admitted.instrument(span).await
}
