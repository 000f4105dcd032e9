//! One JSON value as a shape's rules read it.

use std::{borrow::Cow, ops::Range};

use keyweir_config::{
    dialect::{Condition, Field},
    refusal::{Reason, Refusal},
};

use super::scan::{Scanner, text_of};
use crate::text::label;

/// What the filter has done to a value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Kept,
    /// A list that has lost all its items.
    Emptied,
    Cut,
}

pub(super) struct Member<'a> {
    /// In the rules' own spelling, if they know it.
    pub key: Cow<'a, str>,
    pub start: usize,
    pub value: Range<usize>,
    pub fate: Fate,
}

pub(super) struct Object<'a, 'm> {
    pub text: &'a str,
    pub protobuf: bool,
    pub members: &'m mut [Member<'a>],
    /// The value itself, if it is not an object.
    pub scalar: Option<&'a str>,
}

impl<'a> Object<'a, '_> {
    /// Empty for an absent field.
    pub fn read(&self, field: &Field) -> Result<Cow<'a, str>, Refusal> {
        let Some((first, deeper)) = field.0.split_first() else {
            return self.scalar.map_or(Ok("".into()), text_of);
        };
        let mut value = self.members.iter().find(|member| member.key == *first).map(|member| member.value.clone());
        for key in deeper {
            value = value.map_or(Ok(None), |object| self.member_of(object.start, key))?;
        }
        value.map_or(Ok("".into()), |value| text_of(&self.text[value]))
    }

    /// The first of `fields` that is present.
    pub fn read_any(&self, fields: &[Field]) -> Result<Cow<'a, str>, Refusal> {
        let mut values = fields.iter().map(|field| self.read(field));
        values.find(|value| !value.as_ref().is_ok_and(|text| text.is_empty())).unwrap_or(Ok("".into()))
    }

    pub fn meets(&self, condition: &Condition, exactly: bool) -> Result<bool, Refusal> {
        for test in &condition.0 {
            if !test.holds(&self.read(&test.field)?, exactly) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A condition on fields keeps only objects, and one on `.` only other values.
    pub fn is_kept_by(&self, conditions: &[Condition]) -> Result<bool, Refusal> {
        for condition in conditions {
            let on_value = condition.0.iter().any(|test| test.field.0.is_empty());
            if on_value == self.scalar.is_some() && self.meets(condition, true)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the field is there, and is neither null nor false.
    pub fn is_set(&self, key: &str) -> bool {
        let member = self.members.iter().find(|member| member.key == key);
        member.is_some_and(|member| !matches!(&self.text[member.value.clone()], "null" | "false"))
    }

    pub fn cut(&mut self, key: &str) {
        self.members.iter_mut().filter(|member| member.key == key).for_each(|member| member.fate = Fate::Cut);
    }

    pub fn refuse_repeats(&self) -> Result<(), Refusal> {
        let keys = || self.members.iter().map(|member| &*member.key);
        let repeated = if self.members.len() <= 16 {
            keys()
                .enumerate()
                .find(|(index, key)| keys().take(*index).any(|earlier| earlier == *key))
                .map(|(_, key)| key)
        } else {
            let mut seen = std::collections::HashSet::new();
            keys().find(|key| !seen.insert(*key))
        };
        repeated.map_or(Ok(()), |key| Err(repeat(key)))
    }

    fn member_of(&self, start: usize, wanted: &str) -> Result<Option<Range<usize>>, Refusal> {
        let (mut scanner, mut found) = (Scanner::new(self.text, start, u16::MAX), None);
        let mut more = scanner.peek() == Some(b'{') && scanner.open(b'}')?;
        while more {
            let key = text_of(&self.text[scanner.key()?])?;
            scanner.peek();
            let start = scanner.at;
            scanner.skip()?;
            if (key == wanted || is_other_spelling(&key, wanted, self.protobuf)?)
                && found.replace(start..scanner.at).is_some()
            {
                return Err(repeat(wanted));
            }
            more = scanner.more(b'}')?;
        }
        Ok(found)
    }
}

/// True for protobuf's snake_case of `known`. Any other spelling of it is refused: some parsers ignore case, and
/// others would take the key for an unknown one.
#[inline]
pub(super) fn is_other_spelling(written: &str, known: &str, protobuf: bool) -> Result<bool, Refusal> {
    let differ = |own: Option<&u8>, other: Option<&u8>| {
        let letters = own.zip(other).filter(|(own, other)| own.is_ascii_alphabetic() && other.is_ascii_alphabetic());
        letters.is_some_and(|(own, other)| !own.eq_ignore_ascii_case(other))
    };
    // Nearly any two keys differ in their first or their last letter.
    let (own, other) = (written.as_bytes(), known.as_bytes());
    if differ(own.first(), other.first()) || differ(own.last(), other.last()) {
        return Ok(false);
    }
    compare_spellings(written, known, protobuf)
}

fn compare_spellings(written: &str, known: &str, protobuf: bool) -> Result<bool, Refusal> {
    fn folded(key: &str) -> impl Iterator<Item = char> {
        key.chars().filter(|letter| !matches!(letter, '_' | '-')).map(|letter| match letter {
            '\u{17f}' => 's',
            '\u{212a}' => 'k',
            other => other.to_ascii_lowercase(),
        })
    }
    if !folded(written).eq(folded(known)) {
        return Ok(false);
    }
    let snake = known
        .chars()
        .flat_map(|letter| letter.is_ascii_uppercase().then_some('_').into_iter().chain([letter.to_ascii_lowercase()]));
    if protobuf && written.chars().eq(snake) {
        return Ok(true);
    }
    Err(Reason::UnreadableBody
        .refuse(format!("the body has another spelling of the key `{known}`, which parsers differ on")))
}

fn repeat(key: &str) -> Refusal {
    Reason::UnreadableBody.refuse(format!("the body has the key `{}` twice in one object", label(key)))
}
