//! The reading that git, GitHub, registries and MCP need before a request leaves.

use std::sync::Arc;

use http::{
    HeaderMap, HeaderValue, Method,
    header::{
        ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, RANGE,
    },
};
use keyweir_config::{
    policy::Provider,
    protocol::Protocol,
    refusal::{Reason, Refusal},
};

use super::{HttpCall, RequestBody, age, pull_requests::Judged, rewrite::Rewrite};
use crate::{
    inspect::{
        decode::{Decoder, Step},
        protocol::{
            Next, Notes, Question,
            git::{self, Push},
            lfs, pull_requests, registry,
        },
    },
    relay::path::{Context, Permitted},
};

/// Checks the request by its provider's protocol, and returns what is to be done to the reply.
pub(super) async fn inspect(
    context: Context<'_>,
    request: &Permitted<'_>,
    call: &mut HttpCall<'_>,
    notes: &mut Notes,
) -> Result<Option<Rewrite>, Refusal> {
    let (parsed, provider) = (&request.parsed, request.permit.provider());
    let Some(protocol) = provider.rules.protocol() else { return Ok(None) };
    let question = Question {
        provider,
        protocol,
        method: parsed.method,
        host: &parsed.target.host,
        path: &parsed.path,
        query: call.head.uri.query(),
        headers: &call.head.headers,
    };
    let judged = Judged { context, permit: &request.permit, headers: &call.head.headers };
    match question.check_head(notes)? {
        Next::Nothing => Ok(notes.has_pages.then_some(Rewrite::Pages)),
        Next::Fetch => {
            call.head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(git::FETCH_TYPE));
            Ok(None)
        }
        Next::PushCommands => {
            let push = read_push(context, &call.head.headers, &mut call.body).await?;
            notes.subject.refs = push.updates.iter().map(|(name, _)| name.clone()).collect();
            let (push, repository) = (notes.push.insert(push), notes.subject.repository.as_deref().unwrap_or_default());
            let is_for_pull_request = |layer: &Provider| pull_requests::judges_push(layer, repository, push);
            provider.check_layers(|layer| if is_for_pull_request(layer) { Ok(()) } else { push.check(layer) })?;
            if provider.layers().any(is_for_pull_request) {
                judged.check_push(repository, push).await?;
            }
            call.head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(git::PUSH_TYPE));
            Ok(None)
        }
        Next::Age { package, item } => {
            notes.depends_on_age = true;
            age::check_download(context, &request.permit, &package, &item).await?;
            Ok(None)
        }
        Next::Body => {
            if call.head.headers.contains_key(CONTENT_ENCODING) {
                return Err(Reason::UnreadableBody.refuse("this body is read only without a content encoding"));
            }
            let body = call.body.hold(context).await?;
            context.work_on(body.len(), || question.check_body(body, notes)).await?;
            judged.check_mutations(call.head.uri.path(), notes).await?;
            Ok(prepare_json_call(provider, notes, !body.is_empty(), &mut call.head.headers))
        }
        Next::Index(package) if parsed.method == Method::GET => {
            Ok(Some(prepare_index_request(provider, protocol, package, &mut call.head.headers)))
        }
        Next::Index(_) => Ok(None),
    }
}

fn prepare_json_call(
    provider: &Arc<Provider>,
    notes: &Notes,
    has_body: bool,
    headers: &mut HeaderMap,
) -> Option<Rewrite> {
    if has_body {
        // It was read as JSON in UTF-8, so the server must not be told otherwise.
        let kind = if notes.lfs_batch.is_some() { lfs::MEDIA_TYPE } else { "application/json" };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    }
    if let Some(operation) = notes.lfs_batch {
        // The reply is read for its links.
        headers.remove(ACCEPT_ENCODING);
        return Some(Rewrite::LfsBatch(provider.clone(), operation));
    }
    notes.lists_tools.then(|| Rewrite::Tools(provider.clone()))
}

/// Asks for the index in the form that gives each version's time.
fn prepare_index_request(
    provider: &Arc<Provider>,
    protocol: Protocol,
    package: String,
    headers: &mut HeaderMap,
) -> Rewrite {
    let (_, with_times) = registry::index_request(protocol, &package);
    let asked = headers.insert(ACCEPT, HeaderValue::from_static(with_times));
    let accept = asked.as_ref().and_then(|asked| asked.to_str().ok()).unwrap_or_default().into();
    // What is hidden changes with time, so no cached or partial copy will do.
    for name in [IF_NONE_MATCH, IF_MODIFIED_SINCE, IF_RANGE, RANGE] {
        headers.remove(name);
    }
    Rewrite::Index { provider: provider.clone(), protocol, package, accept }
}

/// Reads no further than the piece in which the commands end; the pack streams. A gzipped push is decoded only to be
/// read, and leaves as it came.
async fn read_push(context: Context<'_>, headers: &HeaderMap, body: &mut RequestBody) -> Result<Push, Refusal> {
    let cut = || Reason::UnreadableBody.refuse("the push ends within its commands");
    let undecodable = |error| Reason::UnreadableBody.refuse(format!("the push cannot be decoded: {error}"));
    let mut decoder = Decoder::for_headers(headers).map_err(undecodable)?;
    let (mut decoded_memory, mut decoder_memory) = (context.body_memory(), context.buffer_memory());
    let (mut push, mut as_sent, mut decoded) = (Push::default(), Vec::new(), Vec::new());
    let mut reader = body.reader(context);
    while !push.read(if decoder.is_some() { &decoded } else { &as_sent })? {
        match decoder.as_mut().map_or(Ok(Step::NeedsInput), Decoder::step).map_err(undecodable)? {
            Step::Data(piece) => {
                decoded_memory.grow(piece.len())?;
                decoded.extend_from_slice(&piece);
            }
            Step::NeedsInput => {
                let piece = reader.next_piece().await?.ok_or_else(cut)?;
                as_sent.extend_from_slice(&piece);
                if let Some(decoder) = &mut decoder {
                    decoder.give(Some(piece));
                }
            }
            Step::End => return Err(cut()),
        }
        decoder_memory.resize(decoder.as_ref().map_or(0, Decoder::memory))?;
    }
    reader.keep(as_sent.into());
    Ok(push)
}
