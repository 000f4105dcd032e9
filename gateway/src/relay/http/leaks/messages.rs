//! Searches the messages of a gRPC or Connect request, whether its body streams or is held.

use bytes::Bytes;
use http::HeaderMap;
use keyweir_config::refusal::{Reason, Refusal};

use super::unsearchable;
use crate::{
    inspect::{
        decode::{Decoder, MAX_MESSAGE, Step},
        framing::{ENCODING_HEADERS, Message},
        leaks::{Leak, Search},
    },
    memory::MemoryReservation,
};

/// A body's messages together decode to at most [`MAX_MESSAGE`] and this many times their size.
const MAX_RATIO: usize = 100;

/// The search of one body.
pub(super) struct MessageSearch {
    /// How the messages that say so are compressed.
    encoding: Vec<u8>,
    /// How many more bytes may be decoded.
    allowance: usize,
}

impl MessageSearch {
    pub fn new(headers: &HeaderMap) -> Self {
        let encoding = ENCODING_HEADERS.iter().find_map(|name| headers.get(name));
        let encoding = encoding.map(|name| name.as_bytes().to_ascii_lowercase()).unwrap_or_default();
        Self { encoding, allowance: MAX_MESSAGE }
    }

    /// Searches the next message. It fails if that is compressed and cannot be decoded.
    pub fn find(
        &mut self,
        search: &Search,
        message: &Message<'_>,
        mut memory: MemoryReservation,
    ) -> Result<Option<Leak>, Refusal> {
        self.allowance = self.allowance.saturating_add(MAX_RATIO * message.content.len());
        // The bytes as they are sent come first: the header of gzip data holds a name and a comment.
        let leak = search.find(message.content);
        if leak.is_some() || !message.is_compressed {
            return Ok(leak);
        }
        let decoded = self.decode(message.content, &mut memory)?;
        self.allowance -= decoded.len();
        Ok(search.find(&decoded))
    }

    fn decode(&self, content: &[u8], memory: &mut MemoryReservation) -> Result<Vec<u8>, Refusal> {
        let unreadable =
            |error| unsearchable(Reason::UnreadableBody.refuse(format!("a message cannot be decoded: {error}")));
        let mut decoder = Decoder::new(&self.encoding).map_err(unreadable)?;
        let (mut input, mut decoded) = (Some(Bytes::copy_from_slice(content)), Vec::new());
        while decoded.len() <= MAX_MESSAGE.min(self.allowance) {
            memory.resize(decoded.capacity() + decoder.memory())?;
            match decoder.step().map_err(unreadable)? {
                Step::NeedsInput => decoder.give(input.take()),
                Step::Data(piece) => decoded.extend_from_slice(&piece),
                Step::End => return Ok(decoded),
            }
        }
        Err(too_large())
    }
}

pub(super) fn too_large() -> Refusal {
    let limit = MAX_MESSAGE >> 20;
    let message =
        format!("a message may have {limit} MiB, and all may decode to that and {MAX_RATIO} times their size");
    unsearchable(Reason::TooLarge.refuse(message))
}
