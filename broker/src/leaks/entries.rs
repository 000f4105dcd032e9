//! Splits a file into its named values. It reads dotenv, INI, flat YAML, JSON and PEM, and lines that are only a value.

use serde_json::Value;

const PEM_BEGIN: &str = "-----BEGIN ";
const PEM_END: &str = "-----END ";
pub(super) const QUOTES: [char; 3] = ['"', '\'', '`'];
const COMMENT_MARKS: [char; 2] = ['#', ';'];
/// How the names of secrets end in YAML files, as in `password` or `apiKey`.
const SECRET_ENDINGS: [&str; 4] = ["key", "password", "secret", "token"];
/// What a shell's file may have before a variable's name.
const DECLARATIONS: [&str; 3] = ["export", "declare -x", "set"];

/// One value. A file gives several for one variable where programs would read its line in different ways.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Entry {
    /// `None` for a value that stands alone.
    pub name: Option<String>,
    pub value: String,
    /// Whether it is in a comment, a shell's default or a list. Those mostly hold examples and settings.
    pub is_aside: bool,
}

impl Entry {
    fn new(name: Option<&str>, value: &str) -> Self {
        Self { name: name.map(Into::into), value: value.into(), is_aside: false }
    }

    fn aside(self) -> Self {
        Self { is_aside: true, ..self }
    }
}

/// `text` has no byte-order mark, and its lines end with `\n` alone.
pub(super) fn parse(text: &str) -> Vec<Entry> {
    if let Some(entries) = of_json(text) {
        return entries;
    }
    let mut entries = Vec::new();
    let mut rest = text.trim();
    while !rest.is_empty() {
        rest = read_entry(rest, &mut entries).trim_start();
    }
    let only_line = Some(text.trim()).filter(|text| !text.contains(char::is_whitespace));
    if let Some(line) = only_line.filter(|line| !is_plainly_a_variable(line)) {
        // It may be one password with `=` or `#` in it, and then the part before that must not be shown as a name.
        entries.iter_mut().for_each(|entry| entry.name = None);
        entries.push(Entry::new(None, line));
    }
    entries
}

/// The strings of a JSON object or list, each named by its key. `None` if the text is neither.
pub(super) fn of_json(text: &str) -> Option<Vec<Entry>> {
    let json = serde_json::from_str(text).ok().filter(|json: &Value| json.is_object() || json.is_array())?;
    let (mut entries, mut pending) = (Vec::new(), vec![(None::<&String>, &json)]);
    while let Some((name, json)) = pending.pop() {
        match json {
            Value::String(value) => entries.push(Entry::new(name.map(String::as_str), value)),
            Value::Array(items) => pending.extend(items.iter().map(|item| (name, item))),
            Value::Object(members) => pending.extend(members.iter().map(|(key, item)| (Some(key), item))),
            _ => {}
        }
    }
    Some(entries)
}

/// The lines of base64 in the private blocks of a PEM text. `None` if the text has no block at all.
pub(super) fn private_pem_lines(text: &str) -> Option<Vec<&str>> {
    let mut lines = Vec::new();
    for block in text.split_once(PEM_BEGIN)?.1.split(PEM_BEGIN) {
        let Some((kind, content)) = block.split_once("-----") else { continue };
        if kind.contains("PRIVATE") {
            let content = content.split_once(PEM_END).map_or(content, |(content, _)| content);
            // In a variable, a line may end with a written `\n` or with a space.
            lines.extend(content.split("\\n").flat_map(str::split_whitespace).map(|line| line.trim_end_matches("\\r")));
        }
    }
    Some(lines)
}

/// Reads what starts at the beginning of `text`, and returns what follows it.
fn read_entry<'a>(text: &'a str, entries: &mut Vec<Entry>) -> &'a str {
    let (line, after_line) = text.split_once('\n').unwrap_or((text, ""));
    let is_section = line.starts_with('[') && line.trim_end().ends_with(']');
    if line.starts_with(COMMENT_MARKS) {
        entries.extend(read_comment(line));
        return after_line;
    }
    if is_section {
        return after_line;
    }
    let (name, value) = split_name(line).map_or((None, line), |(name, value)| (Some(name), value.trim_start()));
    let from_value = &text[line.len() - value.len()..];
    // Adds one reading of the line, and any value that lies within that.
    let mut add = |value: &str| {
        entries.push(Entry::new(name, value.trim()));
        let within = default_within(value.trim()).or_else(|| value.strip_prefix("- "));
        entries.extend(within.map(|within| Entry::new(name, within.trim().trim_matches(QUOTES)).aside()));
    };
    if let Some((quoted, after)) = split_quoted(from_value) {
        add(quoted);
        add(&unescape(quoted));
        let (rest_of_line, after_line) = after.split_once('\n').unwrap_or((after, ""));
        if rest_of_line.starts_with(|next: char| !next.is_whitespace() && !"#,;".contains(next)) {
            // A shell joins what stands together, as in 'it'\''s'.
            shlex::split(value).into_iter().flatten().take(1).for_each(|word| add(&word));
        }
        return after_line;
    }
    if value.starts_with(PEM_BEGIN) && !value.contains(PEM_END) {
        let (block, after) = from_value.split_once(PEM_END).unwrap_or((from_value, ""));
        add(block);
        return after.split_once('\n').map_or("", |(_, after_line)| after_line);
    }
    // Most programs start a comment only after a space, and some at any `#`.
    let value = value.trim_start_matches(QUOTES);
    let value = [" #", "\t#"].iter().fold(value, |value, comment| value.split(comment).next().unwrap_or(value));
    add(value);
    add(&unescape(value));
    add(value.split('#').next().unwrap_or(value));
    add(without_what_follows(value));
    after_line
}

/// The readings of a variable that has been commented out, as an older or a production key often is.
fn read_comment(line: &str) -> Vec<Entry> {
    let line = line.trim_start_matches(|first: char| COMMENT_MARKS.contains(&first) || first.is_whitespace());
    // Prose has its labels too, as in `See: …`.
    let is_variable = |name: &str| {
        name.contains('_')
            || SECRET_ENDINGS.iter().any(|ending| name.to_ascii_lowercase().ends_with(ending))
            || line.split_once('=').is_some_and(|(start, _)| start.trim_end().ends_with(name))
    };
    let mut entries = Vec::new();
    if split_name(line).is_some_and(|(name, _)| is_variable(name)) {
        read_entry(line, &mut entries);
    }
    entries.into_iter().map(Entry::aside).collect()
}

/// An unquoted value without what a program may take for syntax: an INI comment, a second variable, a `;` or `,`, or
/// the quote that closes `"NAME=value"`.
fn without_what_follows(value: &str) -> &str {
    let is_variable = |text| split_name(text).is_some_and(|(name, _)| is_upper_case(name));
    let value = match value.split_once(char::is_whitespace) {
        Some((first, rest)) if rest.trim_start().starts_with(';') || is_variable(rest) => first,
        _ => value,
    };
    value.trim_end().trim_end_matches([';', ',']).trim_end_matches(QUOTES)
}

/// The default in a shell's `${NAME:-default}` or `${NAME:=default}`.
fn default_within(value: &str) -> Option<&str> {
    let (_, default) = value.strip_prefix("${")?.strip_suffix('}')?.split_once(':')?;
    default.strip_prefix(['-', '=']).filter(|default| !default.contains('}'))
}

/// The halves of `NAME=VALUE`, `export NAME = VALUE` or `name: value`.
fn split_name(line: &str) -> Option<(&str, &str)> {
    let after = |declaration| line.strip_prefix(declaration).filter(|rest: &&str| rest.starts_with([' ', '\t']));
    let line = DECLARATIONS.into_iter().find_map(after).unwrap_or(line);
    let line = line.strip_prefix("- ").unwrap_or(line).trim_start();
    let halves = [line.split_once('='), line.split_once(": "), line.strip_suffix(':').map(|name| (name, ""))];
    let (name, value) = halves.into_iter().flatten().min_by_key(|(name, _)| name.len())?;
    let name = name.trim().trim_matches(QUOTES);
    // A line of base64 ends with `=` too.
    let is_padding = value.trim_matches(['=', ' ']).is_empty() && line.contains('=') && !is_upper_case(name);
    let is_name = !name.is_empty() && !name.contains(char::is_whitespace) && !name.contains("://");
    (is_name && !is_padding).then_some((name, value))
}

/// What stands between the quote that `text` starts with and its partner, and what follows that.
fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let quote = text.chars().next().filter(|first| QUOTES.contains(first))?;
    let inside = &text[1..];
    let mut characters = inside.char_indices();
    while let Some((at, character)) = characters.next() {
        if character == quote {
            let (quoted, after) = (&inside[..at], &inside[at + 1..]);
            // A quote that was never closed must not swallow the lines up to the next value's opening quote.
            let is_runaway =
                quoted.contains('\n') && after.starts_with(|next: char| !next.is_whitespace() && next != '#');
            return (!is_runaway).then_some((quoted, after));
        }
        if character == '\\' && quote == '"' {
            characters.next();
        }
    }
    None
}

fn unescape(text: &str) -> String {
    let (mut plain, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        match (character == '\\').then(|| characters.next()).flatten() {
            None => plain.push(character),
            Some('n') => plain.push('\n'),
            Some('r') => plain.push('\r'),
            Some('t') => plain.push('\t'),
            Some(other) if other.is_alphanumeric() => plain.extend(['\\', other]),
            Some(other) => plain.push(other),
        }
    }
    plain
}

fn is_plainly_a_variable(line: &str) -> bool {
    let Some((name, value)) = line.split_once('=') else { return false };
    let is_word = |name: &str| name.len() > 2 && name.bytes().all(|byte| byte.is_ascii_alphabetic());
    let has_words = name.contains('_') && name.split('_').any(is_word);
    let is_padding = value.trim_matches('=').is_empty();
    if is_upper_case(name) { has_words || (is_word(name) && !is_padding) } else { has_words && !is_padding }
}

fn is_upper_case(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
}
