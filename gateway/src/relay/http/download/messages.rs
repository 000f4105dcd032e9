//! The messages in a gRPC, gRPC-Web or Connect reply, each of which may be compressed on its own.
//!
//! A compressed message with no secret passes as it came. One with a secret is passed on decoded, as these protocols
//! allow for any message, so that the scrubber finds it.

use std::{borrow::Cow, io, sync::Arc};

use bytes::Bytes;
use http::HeaderMap;
use keyweir_broker::scrub::Scrubber;

use crate::inspect::{
    decode::{Decoder, MAX_MESSAGE, Step},
    framing::{self, COMPRESSED, ENCODING_HEADERS, PREFIX},
};

pub(super) struct Messages {
    scrubber: Arc<Scrubber>,
    encoding: Option<Vec<u8>>,
    unread: Bytes,
    /// The current message's prefix, and its body too if it is compressed.
    held: Vec<u8>,
    /// How much is still to come of a message that is not compressed, which streams.
    to_pass: usize,
}

impl Messages {
    /// `None` if the body is not made of messages; an error if they are compressed in a way that cannot be read.
    pub fn for_headers(headers: &HeaderMap, scrubber: &Arc<Scrubber>) -> io::Result<Option<Self>> {
        let is_framed = framing::is_framed(headers);
        let announced = ENCODING_HEADERS.iter().flat_map(|name| headers.get_all(name));
        let mut announced = announced.filter(|name| *name != "identity");
        let encoding = announced.next().map(|name| name.as_bytes().to_ascii_lowercase());
        if let Some(name) = &encoding
            && (!is_framed || announced.next().is_some() || Decoder::new(name).is_err())
        {
            return Err(io::Error::other("its messages are compressed in an unknown way; have the server use gzip"));
        }
        if !is_framed {
            return Ok(None);
        }
        Ok(Some(Self { scrubber: scrubber.clone(), encoding, unread: Bytes::new(), held: Vec::new(), to_pass: 0 }))
    }

    /// The memory that it takes between two calls.
    pub fn memory(&self) -> usize {
        self.unread.len() + self.held.len()
    }

    pub fn may_change_length(&self) -> bool {
        self.encoding.is_some()
    }

    /// Call it once [`Self::next_piece`] has returned `None`.
    pub fn give(&mut self, piece: Bytes) {
        self.unread = piece;
    }

    /// Whether all the input has been passed on, and it ended with a whole message.
    pub fn is_between_messages(&self) -> bool {
        self.unread.is_empty() && self.held.is_empty() && self.to_pass == 0
    }

    /// The next bytes to scrub and send, or `None` if it needs more input.
    pub fn next_piece(&mut self) -> io::Result<Option<Bytes>> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        if self.to_pass > 0 {
            let piece = self.unread.split_to(self.to_pass.min(self.unread.len()));
            self.to_pass -= piece.len();
            return Ok(Some(piece));
        }
        self.hold_up_to(PREFIX);
        let Some(&[flags, ref length @ ..]) = self.held.first_chunk::<PREFIX>() else { return Ok(None) };
        let length = u32::from_be_bytes(*length) as usize;
        if flags & COMPRESSED == 0 || self.encoding.is_none() {
            self.hold_up_to(PREFIX + length.min(self.unread.len()));
            self.to_pass = PREFIX + length - self.held.len();
            return Ok(Some(std::mem::take(&mut self.held).into()));
        }
        if length > MAX_MESSAGE {
            return Err(too_large());
        }
        self.hold_up_to(PREFIX + length);
        if self.held.len() < PREFIX + length {
            return Ok(None);
        }
        let message = Bytes::from(std::mem::take(&mut self.held));
        let decoded = self.decode(message.slice(PREFIX..))?;
        if matches!(self.scrubber.scrub(&decoded, true), Cow::Borrowed(_)) {
            return Ok(Some(message));
        }
        let length = (decoded.len() as u32).to_be_bytes();
        Ok(Some([&[flags & !COMPRESSED][..], &length, &decoded].concat().into()))
    }

    /// What is left when the input ends. A part of a compressed message cannot be checked.
    pub fn finish(self) -> io::Result<Option<Bytes>> {
        if self.held.len() > PREFIX {
            return Err(io::Error::other("it ends within a compressed message"));
        }
        Ok((!self.held.is_empty()).then(|| self.held.into()))
    }

    fn hold_up_to(&mut self, length: usize) {
        let missing = length.saturating_sub(self.held.len());
        self.held.extend_from_slice(&self.unread.split_to(missing.min(self.unread.len())));
    }

    fn decode(&self, body: Bytes) -> io::Result<Vec<u8>> {
        let mut decoder = Decoder::new(self.encoding.as_deref().unwrap_or_default())?;
        let (mut body, mut decoded) = (Some(body), Vec::new());
        loop {
            match decoder.step()? {
                Step::Data(piece) if decoded.len() + piece.len() > MAX_MESSAGE => return Err(too_large()),
                Step::Data(piece) => decoded.extend_from_slice(&piece),
                Step::NeedsInput => decoder.give(body.take()),
                Step::End => return Ok(decoded),
            }
        }
    }
}

fn too_large() -> io::Error {
    io::Error::other(format!("a compressed message is larger than {} MiB; turn compression off", MAX_MESSAGE >> 20))
}
