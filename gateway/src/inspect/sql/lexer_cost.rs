//! Keeps a text from holding up PostgreSQL's lexer, which cannot be stopped once it has begun.
//!
//! In a row of operator characters, the lexer matches the whole rest of the row for each `+`, `-` or `/*` that it takes
//! from the start. So its work grows with the square of the row's length.

const OPERATOR_CHARACTERS: &[u8] = b"~!@#^&|`?+-*/%<>=";
/// The work that any text may cost, which is that of one row of 4,096 characters.
const BASE_WORK: usize = 1 << 24;
/// What each byte adds to that, so that a long text may have many lines of dashes.
const WORK_PER_BYTE: usize = 32;

/// Rows in strings and comments count too, since only the lexer can tell them apart.
pub(super) fn is_too_costly(text: &str) -> bool {
    let rows = text.as_bytes().split(|byte| !OPERATOR_CHARACTERS.contains(byte));
    let costly_rows = rows.filter(|row| row.iter().any(|byte| b"+-/".contains(byte)));
    let work = costly_rows.fold(0, |work: usize, row| work.saturating_add(row.len().saturating_pow(2)));
    work > BASE_WORK + WORK_PER_BYTE * text.len()
}
