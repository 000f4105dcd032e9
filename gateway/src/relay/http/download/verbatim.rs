//! Passes a compressed reply on as it came, while a decoder checks it for secrets.
//!
//! A compressed byte is released only after all that it could decode to has been checked.

use std::{
    collections::VecDeque,
    io,
    ops::Range,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use keyweir_broker::scrub::{self, Scrubber};

use crate::inspect::{
    decode::{Decoder, MAX_BLOCK, MAX_HELD, Step},
    usage::Meter,
};

/// How much input the decoder gets at once.
const SLICE: usize = 32 << 10;

pub(super) struct Verbatim {
    decoder: Decoder,
    /// For the decoded bytes, and for the compressed ones, which can hold plain text such as a file's name.
    scanners: Option<(scrub::Stream, scrub::Stream)>,
    /// Input that the decoder has not had yet.
    unread: Bytes,
    /// Input that the decoder has had, and that has not been released.
    held: VecDeque<u8>,
    /// The part of the input that the workload asked for.
    wanted: Range<u64>,
    released: u64,
    /// The input before this offset may be released.
    cleared: u64,
    decoded: u64,
    /// The next offset to clear, and how many decoded bytes must be known to be clean for that.
    checkpoint: (u64, u64),
    input_ended: bool,
    is_checked: bool,
}

impl Verbatim {
    pub fn new(decoder: Decoder, scrubber: Option<&Arc<Scrubber>>, wanted: Range<u64>) -> Self {
        Self {
            decoder,
            scanners: scrubber.map(|scrubber| (scrubber.stream(true), scrubber.stream(true))),
            unread: Bytes::new(),
            held: VecDeque::new(),
            wanted,
            released: 0,
            cleared: 0,
            decoded: 0,
            checkpoint: (0, 0),
            input_ended: false,
            is_checked: false,
        }
    }

    /// Call it once [`Self::poll_check`] is ready. `None` says that the input has ended.
    pub fn give(&mut self, piece: Option<Bytes>) {
        self.input_ended = piece.is_none();
        self.unread = piece.unwrap_or_default();
        self.feed_decoder();
    }

    /// Checks all the input that it has been given.
    pub fn poll_check(&mut self, cx: &mut Context<'_>, meter: &mut Option<Box<Meter>>) -> Poll<io::Result<()>> {
        while !self.is_checked {
            // A little input can decode to very much, and must not keep the thread from other requests.
            ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
            match self.decoder.step()? {
                Step::Data(piece) => {
                    meter.iter_mut().for_each(|meter| meter.feed(&piece));
                    self.decoded += piece.len() as u64;
                    self.scan(piece, false)?;
                }
                Step::End if self.input_ended => {
                    self.scan(Bytes::new(), true)?;
                    self.cleared = self.consumed();
                    self.is_checked = true;
                }
                Step::NeedsInput | Step::End => {
                    self.scan(Bytes::new(), false)?;
                    self.advance_checkpoint();
                    if self.unread.is_empty() {
                        break;
                    }
                    self.feed_decoder();
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Takes the wanted bytes that have been cleared, which may be none.
    pub fn release(&mut self) -> io::Result<Bytes> {
        let (start, end) = (self.released, self.cleared);
        let rest = self.held.split_off((end - start) as usize);
        let cleared = Bytes::from(Vec::from(std::mem::replace(&mut self.held, rest)));
        self.released = end;
        if self.held.len() > MAX_HELD {
            return Err(io::Error::other("too much of the compressed reply decodes to nothing"));
        }
        let index = |offset: u64| (offset.clamp(start, end) - start) as usize;
        Ok(cleared.slice(index(self.wanted.start)..index(self.wanted.end)))
    }

    /// Whether the whole input has been checked.
    pub fn is_checked(&self) -> bool {
        self.is_checked
    }

    /// Whether all the wanted bytes have been released.
    pub fn is_done(&self) -> bool {
        self.released >= self.wanted.end || (self.is_checked && self.held.is_empty())
    }

    /// The memory that it takes, with its decoder.
    pub fn memory(&self) -> usize {
        self.unread.len() + self.held.len() + self.decoder.memory()
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// All the input so far, provided that none has been released.
    pub fn into_input(mut self) -> Bytes {
        self.held.extend(&self.unread[..]);
        Vec::from(self.held).into()
    }

    fn consumed(&self) -> u64 {
        self.released + self.held.len() as u64
    }

    fn feed_decoder(&mut self) {
        let slice = self.unread.split_to(self.unread.len().min(SLICE));
        self.held.extend(&slice[..]);
        if let Some((_, compressed)) = &mut self.scanners {
            compressed.push(slice.clone(), self.input_ended);
        }
        self.decoder.give((!self.input_ended).then_some(slice));
    }

    fn scan(&mut self, piece: Bytes, is_last: bool) -> io::Result<()> {
        let Some((decoded, compressed)) = &mut self.scanners else { return Ok(()) };
        decoded.push(piece, is_last);
        if decoded.has_found_secret() || compressed.has_found_secret() {
            return Err(io::Error::other(
                "a secret is inside its compressed data; ask for it with `Accept-Encoding: identity`",
            ));
        }
        Ok(())
    }

    /// Called when the decoder has given out all that it can. It may still hold a block that is not complete, and
    /// the scanner a tail that could begin a secret.
    fn advance_checkpoint(&mut self) {
        let undecided = self.scanners.as_ref().map_or(0, |(decoded, _)| decoded.held());
        let (offset, must_be_clean) = self.checkpoint;
        if self.decoded - undecided as u64 >= must_be_clean {
            self.cleared = offset;
            self.checkpoint = (self.consumed().saturating_sub(MAX_BLOCK as u64), self.decoded);
        }
    }
}
