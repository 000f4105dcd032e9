//! Steps through JSON text, checking it against RFC 8259 and building nothing.

use std::{borrow::Cow, ops::Range};

use keyweir_config::refusal::{Reason, Refusal};

use super::string::string_end;

pub(crate) struct Scanner<'a> {
    text: &'a str,
    pub at: usize,
    /// How many more levels may open.
    levels_left: u16,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str, at: usize, levels: u16) -> Self {
        Self { text, at, levels_left: levels }
    }

    /// The next byte that is not white space.
    pub fn peek(&mut self) -> Option<u8> {
        while matches!(self.byte(), Some(b' ' | b'\n' | b'\r' | b'\t')) {
            self.at += 1;
        }
        self.byte()
    }

    /// Steps over `{` or `[`. False if `closer` follows at once.
    pub fn open(&mut self, closer: u8) -> Result<bool, Refusal> {
        let deep = || Reason::TooLarge.refuse("the body is nested deeper than `[limits] json_depth`");
        self.levels_left = self.levels_left.checked_sub(1).ok_or_else(deep)?;
        self.at += 1;
        Ok(!self.close(closer))
    }

    /// After an item: true if another follows, false if `closer` does.
    pub fn more(&mut self, closer: u8) -> Result<bool, Refusal> {
        if self.close(closer) { Ok(false) } else { self.expect(b',').map(|()| true) }
    }

    /// A member's key with its quotes, and the colon after it.
    pub fn key(&mut self) -> Result<Range<usize>, Refusal> {
        self.peek();
        let start = self.at;
        self.string()?;
        let key = start..self.at;
        self.expect(b':').map(|()| key)
    }

    pub fn skip(&mut self) -> Result<(), Refusal> {
        match self.peek() {
            Some(b'"') => self.string(),
            Some(opener @ (b'{' | b'[')) => {
                let closer = opener + 2;
                let mut more = self.open(closer)?;
                while more {
                    if opener == b'{' {
                        self.key()?;
                    }
                    self.skip()?;
                    more = self.more(closer)?;
                }
                Ok(())
            }
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ => {
                let rest = self.rest();
                let word = ["true", "false", "null"].into_iter().find(|word| rest.starts_with(word.as_bytes()));
                self.at += word.ok_or_else(|| self.broken())?.len();
                Ok(())
            }
        }
    }

    pub fn finish(&mut self) -> Result<(), Refusal> {
        self.peek().map_or(Ok(()), |_| Err(self.broken()))
    }

    pub fn broken(&self) -> Refusal {
        Reason::UnreadableBody.refuse(format!("the body is not valid JSON at byte {}", self.at))
    }

    fn string(&mut self) -> Result<(), Refusal> {
        self.expect(b'"')?;
        let end = string_end(self.text.as_bytes(), self.at);
        self.at = end.unwrap_or_else(|fault| fault);
        end.map(drop).map_err(|_| self.broken())
    }

    fn number(&mut self) -> Result<(), Refusal> {
        self.take(b"-");
        if !self.take(b"0") {
            self.digits()?;
        }
        if self.take(b".") {
            self.digits()?;
        }
        if self.take(b"eE") {
            self.take(b"+-");
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> Result<(), Refusal> {
        let count = self.rest().iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.at += count;
        if count == 0 { Err(self.broken()) } else { Ok(()) }
    }

    fn close(&mut self, closer: u8) -> bool {
        let closes = self.peek() == Some(closer);
        self.at += usize::from(closes);
        self.levels_left += u16::from(closes);
        closes
    }

    fn expect(&mut self, byte: u8) -> Result<(), Refusal> {
        self.peek();
        if self.take(&[byte]) { Ok(()) } else { Err(self.broken()) }
    }

    fn take(&mut self, any_of: &[u8]) -> bool {
        let found = self.byte().is_some_and(|byte| any_of.contains(&byte));
        self.at += usize::from(found);
        found
    }

    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    fn rest(&self) -> &'a [u8] {
        self.text.as_bytes().get(self.at..).unwrap_or_default()
    }
}

/// A checked value as rules see it: a string's text, `""` for null, `"{"`, `"["`, or a number or truth as written.
pub(crate) fn text_of(value: &str) -> Result<Cow<'_, str>, Refusal> {
    Ok(match value.as_bytes() {
        // These texts are mostly short keys, for which a loop with no branch is quicker than a search.
        [b'"', inner @ .., b'"'] if inner.iter().fold(true, |plain, byte| plain & (*byte != b'\\')) => {
            value[1..value.len() - 1].into()
        }
        [b'"', ..] => {
            let unpaired = |_| Reason::UnreadableBody.refuse("a key or value that the rules read is not Unicode");
            serde_json::from_str::<String>(value).map_err(unpaired)?.into()
        }
        [b'{' | b'[', ..] => value[..1].into(),
        b"null" => "".into(),
        _ => value.into(),
    })
}
