//! `[leaks]` for an HTTP request: its headers, and its body, which is either held and searched whole or searched as it
//! streams.

mod messages;
mod upload;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, header::CONTENT_ENCODING};
use keyweir_config::{refusal::Refusal, schema::LeakAction};

use self::messages::MessageSearch;
pub(super) use self::upload::screen;
use super::HttpCall;
use crate::{
    inspect::{
        decode, framing,
        headers::tokens,
        leaks::{Leak, Search},
    },
    relay::path::{Context, LeakWatch, Report},
};

/// How a refusal names the place of a secret.
const BODY: &str = "the body";
/// A body that states a length of up to this is held, so that the origin hears nothing of a request that is refused.
const MAX_HELD_SIZE: u64 = 1 << 20;
/// Codings that leave the content readable. S3's clients name their framing as one.
const PLAIN_CODINGS: [&str; 3] = ["", "identity", "aws-chunked"];

/// Returns the refusal for the first secret that is found. A body that is left to stream gets a watch.
pub(super) async fn find(
    context: Context<'_>,
    search: Arc<Search>,
    call: &mut HttpCall<'_>,
    report: &Report,
) -> Result<Option<Refusal>, Refusal> {
    let login_of_link = call.login_of_link(report.permit.as_ref());
    let is_own = |name: &HeaderName| login_of_link.is_none_or(|login| !login.contains_key(name));
    if let Some(leak) = search.find(&as_text(&call.head.headers, is_own)) {
        return Ok(Some(leak.refusal("a header")));
    }
    let limit = context.config.limits.body.0 as u64;
    let is_within = |size: u64| call.body.length().is_some_and(|length| length <= size.min(limit));
    let must_hold = match context.leak_action() {
        // A decoder may keep back what it has read, so no part of a compressed body is known to be clean before its end.
        LeakAction::Refuse => is_within(MAX_HELD_SIZE) || is_compressed(&call.head.headers),
        LeakAction::Warn => is_within(limit) && (is_within(MAX_HELD_SIZE) || is_compressed(&call.head.headers)),
    };
    let must_hold = must_hold && !upload::has_messages(&call.head.headers);
    if must_hold {
        call.body.hold(context).await?;
    }
    if call.body.held().is_none() {
        call.leak_watch = LeakWatch::with_search(context, search, report).map(Box::new);
        return Ok(None);
    }
    find_in_body(context, &search, &call.head.headers, &call.body.read).await
}

/// Searches a body that was to stream, and that a later stage has held after all.
pub(super) async fn check_held(context: Context<'_>, call: &mut HttpCall<'_>) -> Result<(), Refusal> {
    let Some(mut watch) = call.leak_watch.take() else { return Ok(()) };
    match find_in_body(context, watch.search(), &call.head.headers, &call.body.read).await? {
        Some(refusal) if watch.only_warns() => watch.found(refusal),
        // The request has no record yet, so this refusal becomes its own.
        found => found.map_or(Ok(()), Err),
    }
}

async fn find_in_body(
    context: Context<'_>,
    search: &Search,
    headers: &HeaderMap,
    body: &Bytes,
) -> Result<Option<Refusal>, Refusal> {
    let is_packed = !body.is_empty() && (is_compressed(headers) || framing::is_framed(headers));
    // The bytes as they are sent come first: the header of a gzip file holds a name and a comment.
    let find = || match search.find(body) {
        None if is_packed => find_unpacked(context, search, headers, body),
        leak => Ok(leak),
    };
    // What is compressed may be of any size.
    match context.work_on(if is_packed { usize::MAX } else { Search::size_of_work(body) }, find).await {
        Err(_) if context.leak_action() == LeakAction::Warn => Ok(None),
        found => Ok(found?.map(|leak| leak.refusal(BODY))),
    }
}

/// Searches a body without its `Content-Encoding`, and then each of its messages without its own compression.
fn find_unpacked(
    context: Context<'_>,
    search: &Search,
    headers: &HeaderMap,
    body: &Bytes,
) -> Result<Option<Leak>, Refusal> {
    let decoded = match is_compressed(headers) {
        true => decode::whole(headers, body, context.body_memory(), context.buffer_memory()).map_err(unsearchable)?,
        false => None,
    };
    let leak = decoded.as_ref().and_then(|decoded| search.find(decoded));
    if leak.is_some() || !framing::is_framed(headers) {
        return Ok(leak);
    }
    let mut message_search = MessageSearch::new(headers);
    framing::messages(decoded.as_ref().unwrap_or(body))
        .find_map(|message| message_search.find(search, &message, context.buffer_memory()).transpose())
        .transpose()
}

fn unsearchable(mut refusal: Refusal) -> Refusal {
    refusal.message = format!("`[leaks]` must search the body, and {}", refusal.message);
    refusal
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let is_plain = |coding: &str| PLAIN_CODINGS.iter().any(|plain| plain.eq_ignore_ascii_case(coding));
    let is_unreadable = headers.get_all(CONTENT_ENCODING).iter().any(|value| value.to_str().is_err());
    is_unreadable || !tokens(headers, &CONTENT_ENCODING).all(is_plain)
}

/// The names and values of the chosen headers, kept apart by a byte that no header holds.
fn as_text(headers: &HeaderMap, is_chosen: impl Fn(&HeaderName) -> bool) -> Vec<u8> {
    let chosen = headers.iter().filter(|(name, _)| is_chosen(name));
    chosen.flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]).collect::<Vec<_>>().join(&0)
}
