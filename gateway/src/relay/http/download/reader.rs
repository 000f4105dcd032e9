//! Works out from a reply's head how its body must be read, and makes the head that the workload gets.

use std::{borrow::Cow, ops::Range, sync::Arc};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRAILER, TRANSFER_ENCODING},
    response::Parts,
};
use hyper::{
    body::{Body, Incoming},
    ext::ReasonPhrase,
};
use keyweir_broker::scrub::{self, Scrubber};
use keyweir_config::{
    policy::Provider,
    refusal::{Reason, Refusal},
};

use super::messages::Messages;
use crate::{
    inspect::{
        decode::Decoder,
        headers::{remove_headers, tokens},
        usage::Meter,
    },
    relay::http::head,
};

/// In other types the placeholder is fitted to the secret's length, so that offsets and length prefixes hold.
const TEXT_TYPES: [&str; 5] = ["text/", "json", "xml", "javascript", "urlencoded"];
/// The type of most replies, which one comparison settles.
const JSON: &str = "application/json";

/// How one reply is read.
#[derive(Default)]
pub struct ReplyReader {
    pub scrubber: Option<Arc<Scrubber>>,
    /// The part of a compressed body that the workload asked for, if that is not all of it.
    pub wanted: Option<Range<u64>>,
    pub(super) decoder: Option<Decoder>,
    pub(super) must_decode: bool,
    pub(super) messages: Option<Box<Messages>>,
    pub(super) meter: Option<Box<Meter>>,
    /// For a body that is read again from its start.
    pub(super) spare_meter: Option<Box<Meter>>,
    pub(super) stream: Option<scrub::Stream>,
    pub(super) changes_length: bool,
    pub(super) has_body: bool,
}

impl ReplyReader {
    pub fn new(
        reply: &Response<Incoming>,
        method: &Method,
        provider: &Provider,
        scrubber: Option<Arc<Scrubber>>,
        must_decode: bool,
    ) -> Result<Self, Refusal> {
        let has_body = method != Method::HEAD
            && !reply.body().is_end_stream()
            && !matches!(reply.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
        let mut reader = Self { scrubber, must_decode, has_body, ..Self::default() };
        let is_read = reader.scrubber.is_some() || provider.dialect.is_some() || must_decode;
        if !is_read || !has_body {
            return Ok(reader);
        }
        let headers = reply.headers();
        let unreadable =
            |why: String| Reason::UnreadableReply.refuse(format!("the reply cannot be scrubbed or metered: {why}"));
        if tokens(headers, &TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case("chunked")) {
            return Err(unreadable("it has a transfer coding other than chunked".into()));
        }
        let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let is_text = kind.is_none_or(is_text_type);
        reader.decoder = Decoder::for_headers(headers).map_err(|error| unreadable(error.to_string()))?;
        let is_file = method == Method::GET && !is_text;
        let dialect = provider.dialect.as_ref().filter(|_| !is_file);
        let new_meter = || dialect.map(|dialect| Box::new(Meter::for_reply(dialect.clone(), headers)));
        reader.meter = new_meter();
        reader.spare_meter = reader.decoder.as_ref().and_then(|_| new_meter());
        // Each event must pass as it comes, and a compressed one cannot be cleared until more has followed.
        reader.must_decode |= kind.is_some_and(is_event_stream);
        if let Some(scrubber) = &reader.scrubber {
            let messages = Messages::for_headers(headers, scrubber).map_err(|error| unreadable(error.to_string()))?;
            reader.messages = messages.map(Box::new);
            let is_text = is_text && reader.messages.is_none();
            let has_compressed_messages = reader.messages.as_deref().is_some_and(Messages::may_change_length);
            reader.stream = Some(scrubber.stream(!is_text));
            reader.must_decode |= has_compressed_messages;
            reader.changes_length = has_compressed_messages || (is_text && !scrubber.keeps_length());
        }
        Ok(reader)
    }

    /// The head for the workload. Its extensions hold the case of the header names, and the reason phrase.
    pub fn head(&self, origin: Parts) -> Response<()> {
        let Parts { status, mut headers, mut extensions, .. } = origin;
        // HTTP/1.1 has trailers only after a body of no stated length.
        let has_trailers = self.has_body && headers.contains_key(TRAILER);
        if headers.contains_key(TRANSFER_ENCODING) || self.changes_length || self.decoder.is_some() || has_trailers {
            headers.remove(CONTENT_LENGTH);
        }
        head::remove_hop_headers(&mut headers);
        if self.decoder.is_some() {
            remove_headers(&mut headers, describes_encoded_body);
        }
        self.scrub_headers(&mut headers);
        if let Some((scrubber, phrase)) = self.scrubber.as_ref().zip(extensions.get::<ReasonPhrase>())
            && matches!(scrubber.scrub(phrase.as_bytes(), false), Cow::Owned(_))
        {
            extensions.remove::<ReasonPhrase>();
        }
        let mut head = Response::new(());
        (*head.status_mut(), *head.headers_mut(), *head.extensions_mut()) = (status, headers, extensions);
        head
    }

    pub(super) fn scrub_headers(&self, headers: &mut HeaderMap) {
        let Some(scrubber) = &self.scrubber else { return };
        let mut tainted = Vec::new();
        for (name, value) in headers.iter_mut() {
            if let Cow::Owned(clean) = scrubber.scrub(value.as_bytes(), false) {
                *value = HeaderValue::from_bytes(&clean).unwrap_or(HeaderValue::from_static(""));
            }
            tainted.extend(matches!(scrubber.scrub(name.as_ref(), false), Cow::Owned(_)).then(|| name.clone()));
        }
        tainted.into_iter().for_each(|name| drop(headers.remove(name)));
    }
}

/// Whether the header is wrong once the body has been decoded.
fn describes_encoded_body(name: &HeaderName) -> bool {
    let name = name.as_str();
    name == CONTENT_ENCODING || name.contains("checksum") || name.ends_with("digest") || name == "content-md5"
}

fn is_text_type(kind: &str) -> bool {
    kind == JSON || (TEXT_TYPES.iter().any(|text| kind.contains(text)) && !kind.contains("grpc"))
}

fn is_event_stream(kind: &str) -> bool {
    kind != JSON && (kind.contains("event-stream") || kind.contains("eventstream"))
}
