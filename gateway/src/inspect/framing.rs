//! The framing that gRPC, gRPC-Web and Connect share: a body is a row of messages, each of which may be compressed.

use http::{HeaderMap, HeaderName, header::CONTENT_TYPE};

/// The headers that say how the compressed messages are compressed.
pub static ENCODING_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("grpc-encoding"), HeaderName::from_static("connect-content-encoding")];
const FRAMED_TYPES: [&str; 3] = ["application/grpc", "application/grpc-web", "application/connect"];
/// Each message starts with a byte of flags and four of length.
pub const PREFIX: usize = 5;
/// The flag of a compressed message.
pub const COMPRESSED: u8 = 1;

pub struct Message<'a> {
    pub is_compressed: bool,
    /// The length that its prefix states.
    pub length: usize,
    /// What there is of it, without the prefix.
    pub content: &'a [u8],
}

/// Whether a body with these headers is made of messages.
pub fn is_framed(headers: &HeaderMap) -> bool {
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let kind = kind.split(['+', ';']).next().unwrap_or_default().trim();
    FRAMED_TYPES.iter().any(|framed| framed.eq_ignore_ascii_case(kind))
}

/// The messages in a body, or in the start of one. The last may be cut short.
pub fn messages(mut body: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let (&[flags, length @ ..], rest) = body.split_first_chunk::<PREFIX>()?;
        let length = u32::from_be_bytes(length) as usize;
        let content;
        (content, body) = rest.split_at(length.min(rest.len()));
        Some(Message { is_compressed: flags & COMPRESSED != 0, length, content })
    })
}

impl Message<'_> {
    pub fn is_whole(&self) -> bool {
        self.content.len() == self.length
    }
}
