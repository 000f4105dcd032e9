//! Reads SQL with PostgreSQL's own parser, and says what each statement does.
//!
//! No refusal from here holds a part of the text, since refusals are recorded and the text has literals.

mod classify;
mod functions;
mod lexer_cost;
mod plpgsql;
pub mod rules;
pub mod settings;
mod tree;

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use keyweir_config::{
    refusal::{Reason, Refusal},
    schema::StatementKind,
};
use pg_query::{ParserOptions, protobuf::ScanToken};

use self::tree::Value;
use crate::memory::MemoryReservation;

/// The longest text that is read. Parameters and the rows of `COPY` are not part of it.
const MAX_TEXT_BYTES: usize = 8 << 20;
const MAX_TOKENS: usize = 400_000;
/// What the lexer holds for each byte of a text, if each is a token.
const LEXER_COST_PER_BYTE: usize = 32;
/// What the parser's trees hold, all together, for each byte and for each token.
const TREE_COST_PER_BYTE: usize = 8;
const TREE_COST_PER_TOKEN: usize = 1 << 10;
/// Room for the deepest tree that the parser returns: 5,000 nodes, which take 36 KB each without optimisation. Only the
/// pages that are touched take memory.
pub const STACK_SIZE: usize = 256 << 20;
/// The `rule` in the record of a text that cannot be read.
pub const UNREADABLE_RULE: &str = "parser";

/// One statement, as far as the gateway needs to know it.
#[derive(Clone, Debug, Default)]
pub struct Statement {
    pub summary: Summary,
    pub effect: Effect,
    /// The prepared statement that it runs with `EXECUTE`.
    pub executes: Option<String>,
}

/// What the rules and the audit log are told of one or more statements.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// What `statements` must list.
    pub kinds: BTreeSet<StatementKind>,
    /// What needs no listing and is only recorded, such as `begin` and `explain`.
    pub forms: BTreeSet<&'static str>,
    pub tables: BTreeSet<String>,
    /// Whether it asks for a transaction that can write.
    pub lifts_read_only: bool,
    /// Why a part of a `DO` block or of a function's body cannot be read.
    pub unreadable_code: Option<String>,
}

/// What a statement does to its connection, which the relay must follow.
#[derive(Clone, Debug, Default)]
pub enum Effect {
    #[default]
    None,
    Commit,
    /// It controls a transaction in another way, as `BEGIN` and `ROLLBACK` do.
    Transaction,
    /// The client will send rows.
    CopyIn,
    Prepare(String, Arc<Statement>),
    /// Forgets the prepared statement of this name, or all of them.
    Deallocate(Option<String>),
}

/// Why a text may not be sent, whatever the rules are.
#[derive(Debug)]
pub struct Rejected {
    pub refusal: Box<Refusal>,
    /// The parser's own words. They quote the text, so they are for the workload alone.
    pub syntax_error: Option<String>,
}

/// Reads the statements of `text`. `memory` counts the trees while they exist.
///
/// Call it only on a thread that has a stack of [`STACK_SIZE`].
pub fn read(text: &[u8], memory: MemoryReservation) -> Result<Vec<Statement>, Rejected> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(too_large(&format!("{} MiB", MAX_TEXT_BYTES >> 20)));
    }
    classify::statements(&mut Parser { memory, held: 0, tokens: 0 }, &decode(text))
}

/// Whether a server with other settings could find the end of a string somewhere else.
///
/// Without `standard_conforming_strings`, a backslash escapes a quote. In an encoding such as SJIS, a backslash can be
/// the second byte of a character.
pub fn depends_on_settings(text: &[u8]) -> bool {
    memchr::memchr_iter(b'\\', text).any(|at| text.get(at + 1) == Some(&b'\'') || (at > 0 && !text[at - 1].is_ascii()))
}

impl Statement {
    /// Whether it is `BEGIN` or `START TRANSACTION`, which run no function.
    pub fn only_begins(&self) -> bool {
        matches!(self.effect, Effect::Transaction) && self.summary.forms.contains("begin")
    }
}

impl Summary {
    pub fn add(&mut self, other: &Self) {
        self.kinds.extend(&other.kinds);
        self.forms.extend(&other.forms);
        self.tables.extend(other.tables.iter().cloned());
        self.lifts_read_only |= other.lifts_read_only;
        self.unreadable_code = self.unreadable_code.take().or_else(|| other.unreadable_code.clone());
    }

    /// Its forms and kinds, for a record.
    pub fn words(&self) -> Vec<String> {
        self.forms.iter().copied().chain(self.kinds.iter().map(|kind| kind.as_str())).map(Into::into).collect()
    }
}

impl From<Refusal> for Rejected {
    fn from(refusal: Refusal) -> Self {
        Self { refusal: Box::new(refusal), syntax_error: None }
    }
}

/// PostgreSQL's lexer and parser, held to the limits for one text and the blocks of code inside it.
struct Parser {
    memory: MemoryReservation,
    held: usize,
    tokens: usize,
}

impl Parser {
    fn scan(&mut self, text: &str) -> Result<Vec<ScanToken>, Rejected> {
        if lexer_cost::is_too_costly(text) {
            return Err(too_large("about 4,000 characters such as + and - in a row"));
        }
        self.memory.resize(self.held + text.len() * LEXER_COST_PER_BYTE)?;
        // For a text without a token, the library would make a slice from a null pointer. So it is given one more.
        let mut tokens = pg_query::scan_tokens(&format!(";{text}")).map_err(syntax_error)?;
        tokens.retain_mut(|token| {
            (token.start, token.end) = (token.start - 1, token.end - 1);
            token.start >= 0
        });
        self.tokens += tokens.len();
        if self.tokens > MAX_TOKENS {
            return Err(too_large(&format!("{MAX_TOKENS} tokens")));
        }
        // Two such tags can become one when the server converts the text to the database's encoding.
        let has_foreign_tag = |token: &ScanToken| {
            let quoted = text_of(text, token).strip_prefix('$').and_then(|rest| rest.split_once('$'));
            quoted.is_some_and(|(tag, _)| !tag.is_ascii())
        };
        if tokens.iter().any(has_foreign_tag) {
            return Err(unreadable("the tag of a dollar quote must be ASCII"));
        }
        self.held += text.len() * TREE_COST_PER_BYTE + tokens.len() * TREE_COST_PER_TOKEN;
        self.memory.resize(self.held)?;
        Ok(tokens)
    }

    /// One tree for each statement.
    fn parse(&mut self, text: &str) -> Result<Vec<Value>, Rejected> {
        self.scan(text)?;
        let parsed = pg_query::parse(text, ParserOptions::DEFAULT).map_err(syntax_error)?;
        let trees = parsed.protobuf.stmts.into_iter().map(|raw| Value::of(&raw.stmt));
        trees.collect::<Result<_, _>>().map_err(|_| unreadable("its tree has an unknown form"))
    }
}

fn text_of<'a>(text: &'a str, token: &ScanToken) -> &'a str {
    text.get(token.start as usize..token.end as usize).unwrap_or_default()
}

/// Text that is not UTF-8 is read as Latin-1. In each encoding that a connection may have, the lexer takes every byte
/// above 127 for a letter, so the tokens are the same.
fn decode(text: &[u8]) -> Cow<'_, str> {
    str::from_utf8(text).map_or_else(|_| text.iter().copied().map(char::from).collect(), Cow::Borrowed)
}

pub fn unreadable(why: &str) -> Rejected {
    let message = format!("the statement cannot be checked, so it is refused: {why}");
    Reason::StatementNotAllowed.refuse(message).by_rule(UNREADABLE_RULE).into()
}

fn syntax_error(error: pg_query::Error) -> Rejected {
    let (pg_query::Error::Parse(words) | pg_query::Error::Scan(words)) = error else {
        return unreadable("the parser failed on it");
    };
    Rejected { syntax_error: Some(words), ..unreadable("it does not parse") }
}

fn too_large(limit: &str) -> Rejected {
    let message = format!("a statement's text has at most {limit}; send the values as parameters, or with COPY");
    Reason::TooLarge.refuse(message).into()
}

#[cfg(test)]
mod tests;
