//! Takes secrets out of what the gateway keeps or shows: records, refusals, captures and approvals.
//!
//! The search does not say where a secret is. But none reaches across a byte outside its alphabet, so each stretch
//! between such bytes is searched alone, and masked whole.

use std::borrow::Cow;

use bytes::Bytes;

use super::Search;
use crate::inspect::{
    decode::{Decoder, Step},
    framing,
};

const MASK: &str = "[secret]";
/// A short text is masked in the smallest parts between these that still hold the secret, so that the rest of a path or
/// a host stays readable.
const DELIMITERS: [char; 3] = [' ', '/', '.'];
/// The most that a compressed body is decoded to, to see whether it may be shown.
const MAX_DECODED: usize = 64 << 20;
/// What the start of a decoder counts for, so that a body of countless tiny messages takes no longer than a large one.
const DECODER_COST: usize = 1 << 10;
/// The ways in which a gRPC or Connect message may be compressed.
const MESSAGE_ENCODINGS: [&str; 4] = ["gzip", "deflate", "zstd", "br"];

impl Search {
    pub fn mask_text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.find(text.as_bytes()).is_none() {
            return text.into();
        }
        let mut masked = String::new();
        let is_same_kind = |a: &u8, b: &u8| self.is_in_stretch(*a) == self.is_in_stretch(*b);
        for stretch in text.as_bytes().chunk_by(is_same_kind) {
            masked += &self.mask_between(&String::from_utf8_lossy(stretch), &DELIMITERS);
        }
        if self.find(masked.as_bytes()).is_some() { MASK.into() } else { masked.into() }
    }

    /// A copy of `body` of the same length, or `None` if it holds no secret. `encoding` is its `Content-Encoding`.
    ///
    /// A body that `is_cut` may end within a secret, so its last stretch is masked too.
    pub fn mask_body(&self, body: &[u8], encoding: &str, is_cut: bool) -> Option<Vec<u8>> {
        let is_packed_secret = self.is_in_packed(body, encoding);
        let open = if is_cut { self.open_tail(body) } else { 0 };
        let holds_secret = is_packed_secret || self.find(body).is_some();
        if !holds_secret && open == 0 {
            return None;
        }
        let mut masked = body.to_vec();
        overwrite(&mut masked[body.len() - open..]);
        if holds_secret {
            let stretches = masked.split_mut(|byte| !self.is_in_stretch(*byte));
            stretches.filter(|stretch| self.find(stretch).is_some()).for_each(overwrite);
            if is_packed_secret || self.find(&masked).is_some() {
                overwrite(&mut masked);
            }
        }
        Some(masked)
    }

    /// How many bytes [`Self::mask_body`] may have to search. What is compressed may be of any size.
    pub fn size_of_masking(body: &[u8], encoding: &str) -> usize {
        let is_packed = !encoding.is_empty() || framing::messages(body).any(|message| message.is_compressed);
        if is_packed { usize::MAX } else { Self::size_of_work(body) }
    }

    fn mask_between(&self, text: &str, delimiters: &[char]) -> String {
        if self.find(text.as_bytes()).is_none() {
            return text.into();
        }
        let Some((delimiter, finer)) = delimiters.split_first() else { return MASK.into() };
        let parts: Vec<String> = text.split(*delimiter).map(|part| self.mask_between(part, finer)).collect();
        let masked = parts.join(&delimiter.to_string());
        match self.find(masked.as_bytes()) {
            None => masked,
            Some(_) if text.starts_with('/') => format!("/{MASK}"),
            Some(_) => MASK.into(),
        }
    }

    /// Bytes beyond ASCII stay together, so that no character is cut in two.
    fn is_in_stretch(&self, byte: u8) -> bool {
        self.alphabet[usize::from(byte)] || !byte.is_ascii()
    }

    /// Whether a compressed body or one of its compressed messages holds a secret. Too much to decode is taken to.
    ///
    /// What is shown has been parted from most of its headers. So any body is read as messages, in each encoding.
    fn is_in_packed(&self, body: &[u8], encodings: &str) -> bool {
        let mut size = 0;
        let mut holds_secret = |packed: &[u8], encoding: &str| self.is_in_decoded(packed, encoding, &mut size);
        if encodings.split(',').any(|encoding| holds_secret(body, encoding)) {
            return true;
        }
        let mut compressed = framing::messages(body).filter(|message| message.is_compressed);
        compressed.any(|message| MESSAGE_ENCODINGS.iter().any(|encoding| holds_secret(message.content, encoding)))
    }

    /// Searches as much as can be decoded. `size` counts that, over all of a body.
    fn is_in_decoded(&self, packed: &[u8], encoding: &str, size: &mut usize) -> bool {
        let Ok(mut decoder) = Decoder::new(encoding.trim().to_ascii_lowercase().as_bytes()) else { return false };
        let (mut input, mut window) = (Some(Bytes::copy_from_slice(packed)), Vec::new());
        *size += DECODER_COST;
        while *size <= MAX_DECODED {
            match decoder.step() {
                Ok(Step::NeedsInput) => decoder.give(input.take()),
                Ok(Step::Data(piece)) => {
                    *size += piece.len();
                    window.drain(..window.len() - self.open_tail(&window));
                    window.extend_from_slice(&piece);
                    if self.find(&window).is_some() {
                        return true;
                    }
                }
                Ok(Step::End) | Err(_) => return false,
            }
        }
        true
    }
}

/// Keeps the length, as binary formats need.
fn overwrite(bytes: &mut [u8]) {
    bytes.fill(b'*');
    if let Some(start) = bytes.get_mut(..MASK.len()) {
        start.copy_from_slice(MASK.as_bytes());
    }
}
