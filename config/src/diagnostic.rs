//! Errors that show the file, the line and the nearest known word.

use std::{fmt::Write, ops::Range, path::PathBuf};

use toml::de::{DeTable, DeValue};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Diagnostic(pub(crate) String);

/// A file's text, kept so that a later error can point into it.
#[derive(Debug)]
pub(crate) struct Document {
    pub label: String,
    pub text: String,
    /// Where its relative paths start.
    pub directory: PathBuf,
}

/// A line that holds one of these may hold a pasted key, so its value is not shown.
const SENSITIVE: [&str; 6] = ["secret", "token", "key", "login", "password", "proxy"];
const MIN_KEY_LENGTH: usize = 16;
/// A longer line is not repeated in an error.
const MAX_LINE_LENGTH: usize = 1000;
const BYTE_ORDER_MARK: char = '\u{feff}';

impl Document {
    pub fn parse<T: serde::de::DeserializeOwned>(&self) -> Result<T, Diagnostic> {
        toml::from_str(&self.text).map_err(|error| self.at_span(error.span(), &reworded(error.message())))
    }

    /// Points at the deepest of `keys` that the file has.
    pub fn at_key(&self, keys: &[&str], message: &str) -> Diagnostic {
        let root = DeTable::parse(&self.text).ok();
        let (mut table, mut span) = (root.as_ref().map(|root| root.get_ref()), None);
        for wanted in keys {
            let Some((key, value)) = table.and_then(|table| table.iter().find(|(key, _)| key.get_ref() == wanted))
            else {
                break;
            };
            span = Some(key.span());
            table = DeValue::as_table(value.get_ref());
        }
        self.at_span(span, message)
    }

    fn at_span(&self, span: Option<Range<usize>>, message: &str) -> Diagnostic {
        let Some(before) = span.and_then(|span| self.text.get(..span.start)) else {
            return Diagnostic(format!("{}: {message}", self.label));
        };
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let number = before.matches('\n').count() + 1;
        let line = self.text[start..].trim_start_matches(BYTE_ORDER_MARK).lines().next().unwrap_or_default();
        if line.len() > MAX_LINE_LENGTH {
            let message = &message[..message.floor_char_boundary(MAX_LINE_LENGTH)];
            let message =
                possible_secrets(message).fold(message.to_owned(), |text, secret| text.replace(secret, "***"));
            return Diagnostic(format!("{}:{number}: {message}", self.label));
        }
        let mut line = line.replace(char::is_control, " ");
        let mut message = message.to_owned();
        if line.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}', '\u{a0}']) {
            message += " (the line has a curly quote or a no-break space; TOML needs plain ones)";
        }
        for secret in possible_secrets(&line.clone()) {
            let stars = "*".repeat(secret.chars().count());
            (line, message) = (line.replace(secret, &stars), message.replace(secret, &stars));
        }
        hide_sensitive_value(&mut line);
        let column = before[start..].trim_start_matches(BYTE_ORDER_MARK).chars().count();
        let mut text = format!("{}:{number}:{}: {message}", self.label, column + 1);
        let _ = write!(text, "\n{number:>5} | {line}\n      | {}^", " ".repeat(column));
        Diagnostic(text)
    }
}

/// Errors are pasted into chats and kept in logs, and a key may have been typed anywhere: this finds the login of a
/// URL, and long words that do not read as names or paths.
fn possible_secrets(line: &str) -> impl Iterator<Item = &str> {
    let logins = line.split(['"', '\'', ' ']).filter(|word| !is_package_version(word)).filter_map(|word| {
        let login = word.rsplit_once('@')?.0;
        Some(login.split_once("://").map_or(login, |(_, login)| login))
            .filter(|login| !login.is_empty() && !login.contains('/'))
    });
    let kinds = |text: &str| {
        [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit]
            .into_iter()
            .filter(|is_kind| text.as_bytes().iter().any(is_kind))
            .count()
    };
    let words = line.split(|character: char| !character.is_ascii_alphanumeric() && !"-_+/=".contains(character));
    logins.chain(words.filter(move |word| {
        let mut runs = word.split(|character: char| !character.is_ascii_alphanumeric());
        let is_uuid = word.len() >= 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        is_uuid
            || (word.len() >= MIN_KEY_LENGTH && !word.starts_with('/') && kinds(word) == 3)
            || runs.any(|run| run.len() >= MIN_KEY_LENGTH && kinds(run) > 1)
    }))
}

/// Whether the word is like `left-pad@1.3.0`. What follows a login's `@` is a host's name, or four numbers.
fn is_package_version(word: &str) -> bool {
    let Some((_, version)) = word.rsplit_once('@').filter(|_| !word.contains(':')) else { return false };
    let numbers = Vec::from_iter(version.trim_start_matches(['^', '~', '<', '>', '=']).split('.'));
    numbers.len() < 4 && numbers.iter().all(|number| number.parse::<u32>().is_ok() || *number == "*")
}

/// A password can look like any word, so it is known only by what it is given to.
fn hide_sensitive_value(line: &mut String) {
    let is_sensitive = |name: &str| {
        let name = name.rsplit([',', '{']).next().unwrap_or_default().to_ascii_lowercase();
        !name.contains(['[', '=']) && SENSITIVE.iter().any(|word| name.contains(word))
    };
    let Some((sign, _)) = line.match_indices(['=', ':']).find(|(sign, _)| is_sensitive(&line[..*sign])) else { return };
    if line[sign + 1..].trim().trim_matches(['"', '\'']).parse::<crate::source::SecretRef>().is_err() {
        line.replace_range(sign + 1.., " (not shown)");
    }
}

/// `; did you mean …?`, or a list of the choices when none is near.
pub(crate) fn suggestion<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let distance = |word: &&&str| strsim::damerau_levenshtein(&wrong.to_lowercase(), word);
    match known.iter().min_by_key(distance) {
        Some(word) if distance(&word) <= 3 => format!("; did you mean `{word}`?"),
        Some(word) => format!("; the nearest is `{word}`, of {}", known.join(", ")),
        None => String::new(),
    }
}

/// serde names the wrong word and the known ones between backticks.
fn reworded(message: &str) -> String {
    let mut words = message.split('`').skip(1).step_by(2);
    match (message.split('`').next(), words.next()) {
        (Some("unknown field "), Some(key @ ("include" | "version"))) => {
            format!("`{key}` belongs at the top of the file, before any [section]")
        }
        _ if message.starts_with("invalid socket address") => {
            "expected an address in numbers and a port, as in \"127.0.0.1:3128\"".into()
        }
        (Some("unknown field "), Some(wrong)) => format!("unknown key `{wrong}`{}", suggestion(wrong, words)),
        (Some("unknown variant "), Some(wrong)) => format!("unknown value `{wrong}`{}", suggestion(wrong, words)),
        // serde would repeat the text, which may be a secret.
        _ if message.starts_with("invalid type: string") => match message.rsplit(", expected ").next() {
            Some("a sequence") => "expected a list: put the text in brackets, as in [\"…\"]".into(),
            expected => format!("expected {}, found text", expected.unwrap_or_default()),
        },
        _ => message.into(),
    }
}
