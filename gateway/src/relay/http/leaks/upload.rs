//! Searches a request's body while it streams to the origin.

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use keyweir_config::refusal::Refusal;
use tokio::task::block_in_place;

use super::{
    BODY, as_text,
    messages::{MessageSearch, too_large},
};
use crate::{
    inspect::{
        decode::MAX_MESSAGE,
        framing::{self, PREFIX},
        leaks::Search,
    },
    relay::path::LeakWatch,
    upstream::Screen,
};

/// A larger message is searched off the threads that serve other requests.
const MAX_INLINE_SIZE: usize = 256 << 10;

/// A body that is one text.
struct Plain(LeakWatch);

/// A body of gRPC or Connect messages. Each leaves as soon as it is whole, since the client may wait for its answer.
struct Messages {
    watch: LeakWatch,
    search: MessageSearch,
    /// The start of the next message.
    held: BytesMut,
}

/// What the body of a request with these headers must pass.
pub fn screen(watch: LeakWatch, headers: &HeaderMap) -> Box<dyn Screen> {
    let watch = watch.follow_files();
    if !has_messages(headers) || watch.only_warns() {
        return Box::new(Plain(watch));
    }
    Box::new(Messages { watch, search: MessageSearch::new(headers), held: BytesMut::new() })
}

/// Whether the body's messages can be told apart as they arrive.
pub(super) fn has_messages(headers: &HeaderMap) -> bool {
    framing::is_framed(headers) && !super::is_compressed(headers)
}

impl Screen for Plain {
    fn pass(&mut self, piece: Bytes, is_last: bool) -> Result<Bytes, Refusal> {
        self.0.pass(BODY, piece, is_last)
    }

    fn check_trailers(&mut self, trailers: &HeaderMap) -> Result<(), Refusal> {
        self.0.check("a trailer", &as_text(trailers, |_| true))
    }

    fn held(&self) -> usize {
        if self.0.only_warns() { 0 } else { self.0.held() }
    }
}

impl Screen for Messages {
    fn pass(&mut self, piece: Bytes, is_last: bool) -> Result<Bytes, Refusal> {
        let Self { watch, search, held } = self;
        watch.renew();
        held.extend_from_slice(&piece);
        let mut end = 0;
        for message in framing::messages(held) {
            if message.length > MAX_MESSAGE {
                return Err(too_large());
            }
            if !message.is_whole() && !is_last {
                break;
            }
            let is_heavy = message.is_compressed || Search::size_of_work(message.content) > MAX_INLINE_SIZE;
            let mut find = || search.find(watch.search(), &message, watch.buffer_memory());
            if let Some(leak) = if is_heavy { block_in_place(find) } else { find() }? {
                watch.found(leak.refusal(BODY))?;
            }
            end += PREFIX + message.content.len();
        }
        Ok(held.split_to(if is_last { held.len() } else { end }).freeze())
    }

    fn check_trailers(&mut self, trailers: &HeaderMap) -> Result<(), Refusal> {
        self.watch.check("a trailer", &as_text(trailers, |_| true))
    }

    fn held(&self) -> usize {
        self.held.len()
    }
}
