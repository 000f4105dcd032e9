//! Searches a gzip file that is sent as it is, with no header to say so.

use std::io::Write;

use flate2::write::MultiGzDecoder;

use super::{Leak, Search};

/// How a gzip file starts.
pub(super) const MAGIC: &[u8] = b"\x1f\x8b\x08";
/// A file is unpacked to this size, and [`MAX_RATIO`] times its own. That keeps the work in step with what was sent.
const BASE_ALLOWANCE: usize = 16 << 20;
const MAX_RATIO: usize = 100;
/// So much input unpacks to a megabyte at most.
const SLICE: usize = 1 << 10;

pub struct GzipFile {
    /// `None` after a fault, or past the allowance. Its buffer holds what is unpacked and not yet cleared.
    decoder: Option<MultiGzDecoder<Vec<u8>>>,
    allowance: usize,
}

impl Default for GzipFile {
    fn default() -> Self {
        Self { decoder: Some(MultiGzDecoder::new(Vec::new())), allowance: BASE_ALLOWANCE }
    }
}

impl GzipFile {
    /// Whether a stream with this first piece may be one. The first byte is enough, since the piece may have no more.
    /// A false start soon fails.
    pub fn may_start_with(piece: &[u8]) -> bool {
        piece.starts_with(&MAGIC[..1])
    }

    /// Unpacks the file's next bytes, and searches what they hold.
    pub fn find(&mut self, search: &Search, piece: &[u8]) -> Option<Leak> {
        let mut slices = piece.chunks(SLICE).peekable();
        while let Some((slice, decoder)) = slices.next().zip(self.decoder.as_mut()) {
            let before = decoder.get_ref().len();
            let is_sound = decoder.write_all(slice).and_then(|()| decoder.flush()).is_ok();
            let unpacked = decoder.get_mut();
            let left = (self.allowance + MAX_RATIO * slice.len()).checked_sub(unpacked.len() - before);
            let is_over = !is_sound || left.is_none();
            if is_over || slices.peek().is_none() || unpacked.len() >= super::WINDOW {
                if let Some(leak) = search.find_in_part(unpacked) {
                    return Some(leak);
                }
                unpacked.drain(..unpacked.len() - search.open_tail(unpacked));
            }
            self.allowance = left.unwrap_or(0);
            self.decoder.take_if(|_| is_over);
        }
        None
    }
}
