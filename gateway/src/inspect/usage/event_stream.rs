//! AWS's binary event stream: a frame is its length, its headers' length, a checksum, headers, payload and a checksum.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

const PRELUDE: usize = 12;
const CHECKSUM: usize = 4;
/// Counts come in small frames; larger ones pass unread.
const MAX_READ_BYTES: usize = 1 << 20;
/// The headers that mark a stream's failure: the name's length, the name, the type of a string, its length and its text.
const FAILURE_HEADERS: [&[u8]; 2] = [b"\x0d:message-type\x07\x00\x09exception", b"\x0d:message-type\x07\x00\x05error"];

#[derive(Default)]
pub(super) struct EventStream {
    frame: Vec<u8>,
    seen: usize,
    /// Whether a frame has said that the reply failed.
    pub has_failed: bool,
}

/// `invoke-with-response-stream` wraps the model's own events in this.
#[derive(Deserialize)]
struct Chunk {
    bytes: String,
}

impl EventStream {
    pub fn feed(&mut self, mut bytes: &[u8], mut read: impl FnMut(&[u8])) {
        while !bytes.is_empty() {
            let (taken, rest) = bytes.split_at(bytes.len().min(self.length() - self.seen));
            self.frame.extend(taken.iter().take(MAX_READ_BYTES - self.frame.len()));
            (self.seen, bytes) = (self.seen + taken.len(), rest);
            if self.seen < self.length() {
                continue;
            }
            let headers = PRELUDE..PRELUDE + self.number(4);
            self.has_failed |= self.frame.get(headers.clone()).is_some_and(marks_failure);
            if let Some(payload) = self.frame.get(headers.end..self.seen - CHECKSUM) {
                let chunk = serde_json::from_slice::<Chunk>(payload).ok();
                read(chunk.and_then(|chunk| BASE64_STANDARD.decode(chunk.bytes).ok()).as_deref().unwrap_or(payload));
            }
            self.frame.clear();
            self.seen = 0;
        }
    }

    fn length(&self) -> usize {
        self.number(0).max(PRELUDE + CHECKSUM)
    }

    fn number(&self, at: usize) -> usize {
        self.frame.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_be_bytes(*bytes) as usize)
    }
}

fn marks_failure(headers: &[u8]) -> bool {
    FAILURE_HEADERS.iter().any(|header| memchr::memmem::find(headers, header).is_some())
}
