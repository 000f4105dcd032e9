//! Searches a text that comes in pieces, and holds back only a tail that more bytes could turn into a secret.
//!
//! What is held back depends on the kind of each byte, and not on any secret's beginning, so it tells a workload nothing
//! about one.

use std::sync::Arc;

use bytes::Bytes;

use super::{Leak, REACH, Search, gzip::GzipFile, layers::MIN_WRAPPED_LINE};

pub struct StreamSearch {
    search: Arc<Search>,
    held: Vec<u8>,
    has_begun: bool,
    /// Set if the stream has begun as a gzip file does.
    gzip: Option<Box<GzipFile>>,
}

impl StreamSearch {
    pub fn new(search: Arc<Search>) -> Self {
        Self { search, held: Vec::new(), has_begun: false, gzip: None }
    }

    /// Takes the next piece, and returns what may now leave.
    pub fn push(&mut self, piece: Bytes, is_last: bool) -> Result<Bytes, Leak> {
        if self.unpacks(&piece) {
            self.gzip.get_or_insert_default().find(&self.search, &piece).map_or(Ok(()), Err)?;
        }
        self.has_begun |= !piece.is_empty();
        let may_wait = !is_last && self.held.len() + piece.len() < 2 * REACH;
        let text = if may_wait && self.search.run_length(piece.iter()) == piece.len() {
            // A run that only grows is not searched again for each small piece.
            self.held.extend_from_slice(&piece);
            if !self.search.ends_short_line(&self.held) {
                return Ok(Bytes::new());
            }
            std::mem::take(&mut self.held).into()
        } else if self.held.is_empty() {
            piece
        } else {
            [&self.held, &piece[..]].concat().into()
        };
        let open = if is_last { 0 } else { self.search.open_tail(&text) };
        let end = text.len() - open;
        // Where a long run is cut, a secret may reach across the cut.
        let searched = if open == REACH { &text[..] } else { &text[..end] };
        self.search.find_in_part(searched).map_or(Ok(()), Err)?;
        self.held.clear();
        self.held.extend_from_slice(&text[end..]);
        Ok(text.slice(..end))
    }

    /// Whether this next piece is a part of a gzip file, so that searching it may take long.
    pub fn unpacks(&self, piece: &[u8]) -> bool {
        self.gzip.is_some() || (!self.has_begun && GzipFile::may_start_with(piece))
    }

    /// Searches what is held, and all that follows, with another search.
    pub fn go_on_with(&mut self, search: Arc<Search>) {
        self.search = search;
    }

    /// The length of the tail that is held back. It is under 32 KiB.
    pub fn held(&self) -> usize {
        self.held.len()
    }
}

impl Search {
    /// The length of the tail of `text` that could be the beginning of a secret.
    pub(super) fn open_tail(&self, text: &[u8]) -> usize {
        if self.ends_short_line(text) { 0 } else { self.run_length(text.iter().rev().take(REACH)) }
    }

    /// A line that is too short to be wrapped ends every secret, so a protocol of lines is not held up.
    fn ends_short_line(&self, text: &[u8]) -> bool {
        let Some(lines) = text.strip_suffix(b"\n").filter(|_| !self.is_in_value(b'\n')) else { return false };
        let last_line = lines.iter().rev().take_while(|byte| **byte != b'\n').take(MIN_WRAPPED_LINE);
        self.run_length(last_line) < MIN_WRAPPED_LINE
    }
}
