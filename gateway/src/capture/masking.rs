//! Keeps what `[leaks]` looks for out of a capture.

use std::{borrow::Cow, sync::OnceLock};

use keyweir_broker::leaks::Watchlist;

use super::format::{Header, Part};
use crate::inspect::leaks::Search;

/// Masks the parts of one capture, which it must be given in order.
pub struct Masking {
    search: Search,
    /// The `Content-Encoding` of the request and of the response, once their heads have passed.
    request_encoding: OnceLock<String>,
    response_encoding: OnceLock<String>,
}

impl Masking {
    pub fn new(search: Search) -> Self {
        Self { search, request_encoding: OnceLock::new(), response_encoding: OnceLock::new() }
    }

    /// Masks a part and its body, and says whether that changed anything.
    ///
    /// `watchlist` is the one in force. It may have gained values while a socket or a stream was open.
    pub(super) fn apply(&self, part: &mut Part, body: &mut Vec<u8>, watchlist: Option<&Watchlist>) -> bool {
        let renewed = watchlist.and_then(|watchlist| self.search.renewed(watchlist.finder()));
        let search = renewed.as_ref().unwrap_or(&self.search);
        let note_encoding = |slot: &OnceLock<String>, headers: &[Header]| {
            slot.get_or_init(|| Header::values(headers, "content-encoding").collect::<Vec<_>>().join(", "));
        };
        let mut is_changed = false;
        let mut mask = |text: &mut String| {
            if let Cow::Owned(masked) = search.mask_text(text) {
                (*text, is_changed) = (masked, true);
            }
        };
        let (extent, encoding) = match part {
            Part::Request(head) => {
                note_encoding(&self.request_encoding, &head.headers);
                mask(&mut head.method);
                (None, None)
            }
            Part::Response { headers, .. } => {
                note_encoding(&self.response_encoding, headers);
                (None, None)
            }
            Part::RequestBody(extent) => (Some(*extent), self.request_encoding.get()),
            Part::ResponseBody(extent) => (Some(*extent), self.response_encoding.get()),
            Part::Message { extent, .. } => (Some(*extent), None),
            Part::Closed { .. } => (None, None),
        };
        part.texts().into_iter().for_each(mask);
        let is_cut = extent.is_some_and(|extent| !extent.is_finished || (body.len() as u64) < extent.size);
        if let Some(masked) = search.mask_body(body, encoding.map_or("", String::as_str), is_cut) {
            (*body, is_changed) = (masked, true);
        }
        is_changed
    }
}
