//! Takes one layer of encoding off a text. Nothing says where an encoded part starts, so each reading is tried.

use std::io::Read;

use keyweir_broker::leaks::is_word_byte;

use super::{gzip, scan};

/// The shortest line at whose end base64 or hex is taken to go on in the next one.
pub(super) const MIN_WRAPPED_LINE: usize = 32;

/// The value of each character in both alphabets of base64. Any other byte counts as zero, which keeps its neighbours
/// apart in the result.
const SEXTETS: [u8; 256] = {
    let alphabet = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let (mut table, mut value) = ([0; 256], 0);
    while value < alphabet.len() {
        table[alphabet[value] as usize] = value as u8;
        value += 1;
    }
    (table[b'-' as usize], table[b'_' as usize]) = (62, 63);
    table
};

/// `words` read as base64, from each of the four places at which a group of characters could start.
pub(super) fn from_base64(words: &[u8]) -> Vec<u8> {
    let (groups, tail) = words.as_chunks::<4>();
    let mut last = [0; 4];
    last[..tail.len()].copy_from_slice(tail);
    let length = (groups.len() + 2) * 3;
    // Three bytes are written as four, which is one instruction. The next write covers the fourth.
    let mut decoded = vec![0; 4 * (length + 1)];
    let mut bits = 0_u64;
    for (index, group) in groups.iter().chain([&last, &[0; 4]]).enumerate() {
        bits = group.iter().fold(bits, |bits, byte| bits << 6 | u64::from(SEXTETS[usize::from(*byte)]));
        for reading in 0..4 {
            let at = reading * (length + 1) + index * 3;
            decoded[at..at + 4].copy_from_slice(&(((bits >> (6 * reading)) as u32) << 8).to_be_bytes());
        }
    }
    decoded
}

/// Each run of at least `min_length` hex digits, read from its first digit and from its second.
pub(super) fn from_hex(words: &[u8], min_length: usize) -> Vec<u8> {
    let mut decoded = Vec::new();
    scan::hex_runs(words, min_length, &mut |run| {
        for digits in [&words[run.clone()], &words[run.start + 1..run.end]] {
            decoded.extend(digits.as_chunks::<2>().0.iter().map(|[high, low]| nibble(*high) << 4 | nibble(*low)));
            decoded.push(0);
        }
    });
    decoded
}

pub(super) fn gzip_starts(text: &[u8]) -> impl Iterator<Item = usize> {
    // No text has the first byte, and one byte is found faster than three.
    let first = memchr::memchr(gzip::MAGIC[0], text).unwrap_or(text.len());
    memchr::memmem::find_iter(&text[first..], gzip::MAGIC).map(move |at| first + at)
}

/// Adds as much as can be unpacked of the gzip data that `text` starts with, up to `limit` bytes.
pub(super) fn from_gzip(text: &[u8], limit: usize, decoded: &mut Vec<u8>) {
    // What came before a fault is kept, and is searched.
    let _ = flate2::bufread::GzDecoder::new(text).take(limit as u64).read_to_end(decoded);
}

/// Adds `text` without its percent and backslash escapes, and with wrapped lines joined.
pub(super) fn unescape(text: &[u8], decoded: &mut Vec<u8>) {
    let mut at = 0;
    while let Some(rest) = text.get(at..).filter(|rest| !rest.is_empty()) {
        let plain = rest.iter().take_while(|byte| !matches!(byte, b'%' | b'\\' | b'\r' | b'\n')).count();
        decoded.extend_from_slice(&rest[..plain]);
        at += plain;
        let Some(first) = text.get(at) else { return };
        let taken = wrap_at(text, at).or_else(|| read_escape(&text[at..], decoded));
        if taken.is_none() {
            decoded.push(*first);
        }
        at += taken.unwrap_or(1);
    }
}

/// Whether an escape starts `text`.
pub(super) fn starts_with_escape(text: &[u8]) -> bool {
    match text {
        [b'%', digits @ ..] | [b'\\', b'x', digits @ ..] => number(digits, 2).is_some(),
        [b'\\', b'u', digits @ ..] => number(digits, 4).is_some(),
        [b'\\', next, ..] => escaped_byte(*next).is_some(),
        _ => false,
    }
}

/// Whether `text` starts with `\n` or `\r`, which JSON within JSON gives more backslashes.
pub(super) fn starts_with_escaped_line_end(text: &[u8]) -> bool {
    let backslashes = text.iter().take_while(|byte| **byte == b'\\').count();
    backslashes > 0 && matches!(text.get(backslashes), Some(b'n' | b'r'))
}

/// The length of the line end at `at`, if it stands between a long word and another.
pub(super) fn wrap_at(text: &[u8], at: usize) -> Option<usize> {
    let length = [&b"\n"[..], b"\r\n"].into_iter().find(|end| text[at..].starts_with(end))?.len();
    let line = &text[at.checked_sub(MIN_WRAPPED_LINE)?..at];
    (is_word_byte(*text.get(at + length)?) && line.iter().copied().all(is_word_byte)).then_some(length)
}

/// Adds what the escape at the start of `text` stands for, and returns its length.
fn read_escape(text: &[u8], decoded: &mut Vec<u8>) -> Option<usize> {
    let (byte, length) = match text {
        [b'%', digits @ ..] => (number(digits, 2)? as u8, 3),
        [b'\\', b'x', digits @ ..] => (number(digits, 2)? as u8, 4),
        [b'\\', b'u', digits @ ..] => {
            // A character beyond the first 65,536 is written as two escapes.
            let second = digits.get(4..).and_then(|rest| number(rest.strip_prefix(b"\\u")?, 4));
            let character = char::decode_utf16([number(digits, 4)?].into_iter().chain(second)).next()?.ok()?;
            decoded.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            return Some(6 * character.len_utf16());
        }
        [b'\\', next, ..] => (escaped_byte(*next)?, 2),
        _ => return None,
    };
    decoded.push(byte);
    Some(length)
}

/// What a backslash and `next` stand for, in JSON or in a shell.
fn escaped_byte(next: u8) -> Option<u8> {
    match next {
        b'n' => Some(b'\n'),
        b'r' => Some(b'\r'),
        b't' => Some(b'\t'),
        b'b' => Some(0x08),
        b'f' => Some(0x0c),
        _ => (next.is_ascii_punctuation() || next == b' ').then_some(next),
    }
}

/// The number that the first `length` hex digits make.
fn number(digits: &[u8], length: usize) -> Option<u16> {
    let digits = digits.get(..length).filter(|digits| digits.iter().all(u8::is_ascii_hexdigit))?;
    Some(digits.iter().fold(0, |number, digit| number << 4 | u16::from(nibble(*digit))))
}

/// The low bits of a letter count from 1, and only letters have bit 6.
fn nibble(digit: u8) -> u8 {
    (digit & 0xf) + 9 * (digit >> 6)
}
