//! Reads a request to a model, and takes out what would make the provider reach outside.

use http::header::CONTENT_ENCODING;
use keyweir_config::{dialect::Dialect, refusal::Refusal};

use super::HttpCall;
use crate::{
    inspect::{decode, model::ModelRequest, usage::Demand},
    relay::path::{Context, Permitted},
};

/// Replaces the call's body if anything must go, and lists that in `stripped`.
pub(super) async fn inspect(
    context: Context<'_>,
    request: &Permitted<'_>,
    dialect: &Dialect,
    call: &mut HttpCall<'_>,
    stripped: &mut Vec<String>,
) -> Result<Demand, Refusal> {
    let size = call.body.hold(context).await?.len();
    let (headers, body) = (&mut call.head.headers, &mut call.body);
    let model_request = ModelRequest {
        provider: request.permit.provider(),
        dialect,
        method: request.parsed.method,
        path: &request.parsed.path,
        query: call.head.uri.query(),
        max_depth: context.config.limits.json_depth,
        needs_usage: context.needs_usage()?,
    };
    // A compressed body may be of any size.
    let size = if headers.contains_key(CONTENT_ENCODING) { usize::MAX } else { size };
    let filter = || {
        let decoded = decode::whole(headers, &body.read, context.body_memory(), context.buffer_memory())?;
        let (edits, findings) = model_request.filter(headers, decoded.as_ref().unwrap_or(&body.read))?;
        if let Some(edits) = edits {
            body.change(context, |as_sent| edits.apply(decoded.unwrap_or(as_sent).into()))?;
        }
        Ok(findings)
    };
    let findings = context.work_on(size, filter).await?;
    *stripped = findings.stripped;
    Ok(findings.demand)
}
