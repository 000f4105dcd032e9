//! HTTP requests: each is taken through the request path, sent, and answered.

mod age;
mod body;
mod call;
mod capture;
mod credentials;
mod download;
pub mod head;
mod leaks;
mod links;
mod model;
mod own_request;
mod protocol;
mod pull_requests;
mod registry;
mod rewrite;
mod send;
mod upgrade;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, header::CONTENT_TYPE};
use http_body_util::{Either, Full, combinators::UnsyncBoxBody};
use hyper::body::Incoming;
use keyweir_broker::oauth::login_file;
use keyweir_config::refusal::Refusal;

pub use self::{body::RequestBody, call::HttpCall, head::ClientConnection};
use super::{
    path::{self, Call, Cleared, Report, credential_unavailable},
    refuse,
};
use crate::{
    audit::record::Outcome,
    inspect::advice::Hints,
    session::{ActiveConfig, Session},
};

/// A reply to the workload: one that the gateway made, or the origin's as it streams.
pub type Reply = Response<Either<Full<Bytes>, UnsyncBoxBody<Bytes, std::io::Error>>>;

/// Answers one request, with the origin's reply or with a refusal.
pub async fn answer(session: Arc<Session>, connection: Arc<ClientConnection>, request: Request<Incoming>) -> Reply {
    let (head, body) = request.into_parts();
    let hints = Hints::of(&head);
    let mut call = HttpCall::new(&connection, head, RequestBody::streaming(body), Some(&session));
    let mut report = Report::new(&session, &call.line());
    report.target = connection.target();
    report.hints = hints;
    let active = session.gateway.active();
    if active.config.capture.is_some() {
        active.refresh_leaks().await;
    }
    capture::request(&session, &active, &mut call, &mut report);
    let reply = match carry_out(&session, &active, &mut call, &mut report).await {
        Ok(reply) => reply,
        Err(refusal) => {
            Box::pin(drop_refused_body(&session, &active, &mut call, &report)).await;
            // Over HTTP/2, hyper would send a body also in reply to HEAD, which clients take for a protocol error.
            let is_head = report.method == Method::HEAD;
            whole(refuse::reply_to(&report, &refusal).map(|body| if is_head { Bytes::new() } else { body }))
        }
    };
    match call.recording.take() {
        Some(recording) => capture::reply(recording, &report.method, reply),
        None => reply,
    }
}

async fn drop_refused_body(session: &Session, active: &ActiveConfig, call: &mut HttpCall<'_>, report: &Report) {
    if report.notes.push.is_some() {
        // git reads no reply before it has sent all of its pack.
        let _ = tokio::time::timeout(active.config.limits.first_byte.0, call.body.discard()).await;
    }
    call.body.read_for_capture().await;
    call.body.discard_in_background(session);
}

/// A reply whose body is at hand.
pub fn whole(reply: Response<Bytes>) -> Reply {
    reply.map(|body| Either::Left(Full::new(body)))
}

async fn carry_out(
    session: &Arc<Session>,
    active: &Arc<ActiveConfig>,
    call: &mut HttpCall<'_>,
    report: &mut Report,
) -> Result<Reply, Refusal> {
    if registry::may_need_lookup(session, active, call) {
        Box::pin(registry::look_up(session, active, call, report)).await?;
    }
    let cleared = path::admit(session, active, call, report).await?;
    if cleared.permit.is_answered_locally() {
        call.body.discard_in_background(session);
        return answer_refresh(session, cleared);
    }
    let reply = send::forward(active, cleared, call, report).await?;
    links::remember_redirect(session, report, &reply);
    let reply = match call.rewrite.take() {
        Some(rewrite) => Box::pin(rewrite.apply(session, active, reply, report)).await?,
        None => reply,
    };
    Ok(match call.registry_part.take() {
        Some(part) => Box::pin(registry::read_reply(session, active, call, part, reply)).await,
        None => reply,
    })
}

/// Answers an agent that refreshes its placeholder login. Forwarding the call would bring back real tokens.
fn answer_refresh(session: &Session, Cleared { permit, mut exchange, .. }: Cleared) -> Result<Reply, Refusal> {
    let provider = permit.provider();
    let format = provider.rules.oauth.as_ref().and_then(|oauth| oauth.login_format);
    let Some((format, placeholder)) = format.zip(session.placeholder(&provider.name)) else {
        let refusal = credential_unavailable("it has no placeholder yet");
        exchange.fail(&refusal);
        return Err(refusal);
    };
    let mut reply = Response::new(Bytes::from(login_file::refresh_answer(format, &placeholder)));
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    exchange.status = Some(reply.status());
    exchange.outcome = Some(Outcome::Complete);
    Ok(whole(reply))
}
