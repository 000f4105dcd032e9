//! Which values count as secrets. A file such as `.env` holds settings too, and to look for `true` or `localhost` would
//! refuse every request. docs/guides/leaks.md states these rules.

use std::collections::{BTreeSet, HashSet};

use percent_encoding::percent_decode_str;

use super::{
    Label, LabelKind, MIN_WORD_LENGTH, Needle,
    entries::{self, Entry},
};
use crate::{Error, Secret, secret::MIN_SECRET_LENGTH};

/// From this length, a value counts without a name or a look that marks it as a secret.
const LONG: usize = 16;
/// Longer than names such as `secp256k1`.
const MIN_RUN_IN_ASIDE: usize = 12;
/// A longer value is looked for in parts of this length, so that a stream need not be held back by more.
const MAX_NEEDLE_LENGTH: usize = 1024;
const MAX_NAME_LENGTH: usize = 80;
/// A value such as `00000000` has fewer different bytes than this.
const MIN_VARIETY: usize = 4;
/// The first line of every key that OpenSSH writes starts so, and says nothing of the key.
const OPENSSH_HEADER: &str = "b3BlbnNzaC1rZXktdjEAAAAA";

/// A name that holds one of these is a secret's.
const SECRET_MARKS: [&str; 9] = ["key", "secret", "token", "pass", "pwd", "auth", "credential", "salt", "private"];
/// A name that ends with one of these words is a setting's, even if it is `TOKEN_URL` or `KEY_FILE`.
#[rustfmt::skip]
const SETTING_WORDS: [&str; 36] = [
    "address", "algorithm", "bucket", "database", "db", "dir", "directory", "domain", "email", "endpoint", "env",
    "environment", "file", "format", "from", "home", "host", "hostname", "hosts", "level", "mode", "model", "name",
    "origins", "path", "project", "provider", "region", "scopes", "timezone", "type", "uri", "url", "user", "username",
    "version",
];
/// What people write where they have no secret yet, or need none. Case, `-`, `_` and spaces are ignored.
#[rustfmt::skip]
const STAND_INS: [&str; 22] = [
    "12345678", "123456789", "1234567890", "changeit", "changeme", "changethis", "development", "disabled", "localhost",
    "minioadmin", "mypassword", "mysecret", "password", "password123", "placeholder", "postgres", "postgresql",
    "production", "replaceme", "required", "secretkey", "undefined",
];

/// What a file holds.
#[derive(Default)]
pub(super) struct Values {
    pub needles: Vec<Needle>,
    /// The names that look like a secret's, and whose values are too short or too common to look for.
    pub weak: BTreeSet<String>,
}

/// What a name says of its value.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Secret,
    Setting,
    Unknown,
}

pub(super) fn of_file(file_name: &str, content: &[u8]) -> Result<Values, Error> {
    if content.starts_with(b"\xff\xfe") || content.starts_with(b"\xfe\xff") {
        return Err("it is UTF-16; save it as UTF-8".into());
    }
    let of_file = Label { kind: LabelKind::File, name: file_name.into() };
    let text = String::from_utf8_lossy(content);
    let is_utf8 = str::from_utf8(content).is_ok();
    if content.contains(&0) && is_utf8 && text.chars().all(|it| it == '\0' || !it.is_control() || it.is_whitespace()) {
        // As after `echo NAME=value >> .env` in Windows PowerShell.
        return Err("it is text with zero bytes, so a part of it may be UTF-16; save it as UTF-8".into());
    }
    if content.contains(&0) || (!is_utf8 && text.contains(|it: char| it.is_control() && !it.is_whitespace())) {
        return Ok(Values { needles: needles(&of_file, vec![content.to_vec()]), ..Values::default() });
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let entries = entries::parse(&text);
    let is_one_value = text.trim().lines().count() == 1 && entries::of_json(&text).is_none();
    let (mut values, mut asides) = (Values::default(), Vec::new());
    let mut seen = HashSet::new();
    for Entry { name, value, is_aside } in entries.iter().filter(|entry| seen.insert(*entry)) {
        if value.contains(char::REPLACEMENT_CHARACTER) && !is_utf8 && !is_aside {
            return Err("a value in it is not UTF-8; save it as UTF-8".into());
        }
        let role = name.as_deref().map_or(if is_one_value { Role::Secret } else { Role::Unknown }, role_of);
        let label = match name.clone().filter(|name| can_be_shown(name)) {
            Some(name) => Label { kind: LabelKind::Variable, name },
            None => of_file.clone(),
        };
        if *is_aside {
            asides.extend(needles(&label, secret_parts_of_aside(role, value)));
            continue;
        }
        let found = needles(&label, secret_parts(role, value));
        let is_secret_url = label.name.to_ascii_lowercase().contains("secret") && value.contains("://");
        if found.is_empty() && (role == Role::Secret || is_secret_url) && !is_no_value(value) {
            values.weak.insert(label.name);
        }
        values.needles.extend(found);
    }
    // Another reading of the same line may have counted.
    for needle in &values.needles {
        values.weak.remove(&needle.label.name);
    }
    // A strong value in a comment does not make up for a weak one in use.
    values.needles.extend(asides);
    Ok(values)
}

/// What to look for of a value that is known to be a secret.
pub(super) fn of_secret(label: &Label, value: &[u8]) -> Vec<Needle> {
    needles(label, str::from_utf8(value).map_or_else(|_| vec![value.to_vec()], |text| secret_parts(Role::Secret, text)))
}

/// The tokens in an agent's login file. Its other values, such as the account's id, are sent with every request.
pub(super) fn of_login_file(label: &Label, content: &[u8]) -> Vec<Needle> {
    let entries = entries::of_json(&String::from_utf8_lossy(content)).unwrap_or_default();
    let secrets = entries.iter().filter(|entry| entry.name.as_deref().map(role_of) == Some(Role::Secret));
    secrets.flat_map(|entry| of_secret(label, entry.value.as_bytes())).collect()
}

fn needles(label: &Label, parts: Vec<Vec<u8>>) -> Vec<Needle> {
    let mut needles = Vec::new();
    for part in parts.iter().filter(|part| part.len() >= MIN_SECRET_LENGTH) {
        let length = part.len().min(MAX_NEEDLE_LENGTH);
        // The first and the last part are enough to find the whole.
        for end in BTreeSet::from([length, part.len()]) {
            let piece = &part[end - length..end];
            if piece.iter().collect::<BTreeSet<_>>().len() >= MIN_VARIETY {
                needles.push(Needle { label: label.clone(), value: Secret::new(piece) });
            }
        }
    }
    needles
}

/// The parts of a value that must not leave. That is all of it, unless it has a structure with public parts.
fn secret_parts(role: Role, value: &str) -> Vec<Vec<u8>> {
    if let Some(members) = entries::of_json(value) {
        let parts_of = |member: &Entry| secret_parts(member.name.as_deref().map_or(role, role_of), &member.value);
        return members.iter().flat_map(parts_of).collect();
    }
    if let Some(lines) = entries::private_pem_lines(value) {
        let lines = lines.into_iter().filter(|line| line.len() >= LONG && !line.starts_with(OPENSSH_HEADER));
        return lines.map(Into::into).collect();
    }
    if let Some(parts) = secret_parts_of_url(value) {
        return parts;
    }
    // Each long line is looked for alone, so that neither indentation nor the kind of line end hides the value.
    let long_lines: Vec<&str> = value.lines().map(str::trim).filter(|line| line.len() >= LONG).collect();
    let texts = if long_lines.is_empty() { vec![value] } else { long_lines };
    let mut parts: Vec<Vec<u8>> = texts.into_iter().filter(|text| counts(role, text)).map(Into::into).collect();
    // A header's value may be saved whole.
    let token = ["Bearer ", "Basic ", "Token "].iter().find_map(|scheme| value.strip_prefix(scheme));
    parts.extend(token.filter(|token| counts(role, token)).map(Into::into));
    parts.extend(passwords_within(value).into_iter().filter(|it| counts(Role::Secret, it)).map(Into::into));
    // A URL may have a space in its query, or stand in a command.
    let with_login = value.split_whitespace().filter(|word| word.contains('@'));
    parts.extend(with_login.filter_map(secret_parts_of_url).flatten());
    parts
}

/// In a comment, a default or a list, only what looks random counts.
fn secret_parts_of_aside(role: Role, value: &str) -> Vec<Vec<u8>> {
    let looks_random = |part: &str| has_random_run(part, MIN_RUN_IN_ASIDE) && !part.contains("EXAMPLE");
    secret_parts(role, value).into_iter().filter(|part| looks_random(&String::from_utf8_lossy(part))).collect()
}

/// A URL's password, and the random parts of its user, path and query. `None` if the value is no URL.
fn secret_parts_of_url(value: &str) -> Option<Vec<Vec<u8>>> {
    let (scheme, rest) = value.split_once("://")?;
    let is_scheme = scheme.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+-_.:".contains(&byte));
    if !is_scheme || rest.contains(char::is_whitespace) {
        return None;
    }
    let (login, location) = rest.rsplit_once('@').unwrap_or(("", rest));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let after_host = location.split_once(['/', '?', ';']).map_or("", |(_, after)| after);
    let mut candidates = vec![(Role::Secret, password)];
    candidates.extend(user.split(['/', '?', '&']).map(|part| (Role::Setting, part)));
    for part in after_host.split(['/', '?', '&', ';', '#']) {
        candidates.push(match part.split_once('=') {
            Some((name, value)) if role_of(name) == Role::Secret => (Role::Secret, value),
            Some((_, value)) => (Role::Setting, value),
            None => (Role::Setting, part),
        });
    }
    let mut parts = BTreeSet::new();
    for (_, part) in candidates.into_iter().filter(|(role, part)| counts(*role, part) || is_token(part)) {
        parts.extend([part.into(), percent_decode_str(part).collect::<Vec<u8>>()]);
    }
    if !password.is_empty() && !counts(Role::Secret, password) && !is_no_value(password) && !is_stand_in(password) {
        // A password that is too short to be found alone is found beside its user and host.
        parts.insert(format!("{login}@{}", location.split(['/', '?', ':']).next().unwrap_or_default()).into());
    }
    Some(parts.into_iter().collect())
}

/// Whether a part of a URL is a UUID or in base64's alphabet for URLs, as the secret part of a webhook often is.
fn is_token(part: &str) -> bool {
    let changes = |kind: fn(&u8) -> bool| part.as_bytes().windows(2).filter(|it| kind(&it[0]) != kind(&it[1])).count();
    let is_plain = part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    // A name with a version or a date in it changes between letters and digits only a few times.
    is_plain && part.len() >= MIN_WORD_LENGTH && changes(u8::is_ascii_digit) + changes(u8::is_ascii_uppercase) >= 8
}

/// The password in a line of `.netrc` or `.pgpass`, or in a connection string such as `Server=db;Password=…`.
fn passwords_within(value: &str) -> Vec<&str> {
    let words: Vec<&str> = value.split_whitespace().collect();
    let mut passwords: Vec<&str> = words.windows(2).filter(|pair| pair[0] == "password").map(|pair| pair[1]).collect();
    if let [_, port, _, _, password] = value.splitn(5, ':').collect::<Vec<_>>()[..]
        && (port == "*" || port.parse::<u16>().is_ok())
    {
        passwords.push(password);
    }
    let pairs = value.split([';', ' ']).filter(|pair| pair.len() < value.len()).filter_map(|pair| pair.split_once('='));
    passwords.extend(pairs.filter(|(name, _)| role_of(name) == Role::Secret).map(|(_, password)| password));
    passwords.extend(password_before_server(value));
    passwords.into_iter().map(|password| password.trim_matches(entries::QUOTES)).collect()
}

/// The password in a connection string with no scheme, such as `app:…@tcp(db:3306)/app` or `app:…@db:5432`.
fn password_before_server(value: &str) -> Option<&str> {
    let (login, server) = value.rsplit_once('@').filter(|(login, _)| !login.contains("://"))?;
    let has_port = server.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let (user, password) = login.split_once(':')?;
    match user {
        // Oracle's form is `jdbc:oracle:thin:user/password@server`.
        "jdbc" => Some(password.split_once('/')?.1),
        "mailto" | "sip" | "sips" => None,
        // An image's digest has neither a port nor a path.
        _ => (has_port || server.contains('/')).then_some(password),
    }
}

fn counts(role: Role, value: &str) -> bool {
    if value.len() < MIN_SECRET_LENGTH || is_no_value(value) || is_stand_in(value) {
        return false;
    }
    match role {
        Role::Secret => true,
        // With a slash, it is a path, a media type or a time zone.
        Role::Unknown => (value.len() >= LONG && !value.contains('/')) || has_random_run(value, MIN_SECRET_LENGTH),
        Role::Setting => has_random_run(value, LONG),
    }
}

/// Whether it is empty, a switch, or only refers to another variable.
fn is_no_value(value: &str) -> bool {
    let is_reference = |name: &str| name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
    let is_switch = ["", "0", "1", "true", "false", "yes", "no", "on", "off"].contains(&&*value.to_ascii_lowercase());
    is_switch || (value.starts_with("${") && value.ends_with('}')) || value.strip_prefix('$').is_some_and(is_reference)
}

fn is_stand_in(value: &str) -> bool {
    let plain = value.to_ascii_lowercase().replace(['-', '_', ' '], "");
    let is_instruction =
        plain.starts_with("your") && ["here", "key", "token", "secret"].iter().any(|end| plain.ends_with(end));
    STAND_INS.contains(&plain.as_str()) || is_instruction
}

/// Whether `length` letters and digits stand in a row, with some of both.
fn has_random_run(value: &str, length: usize) -> bool {
    let is_mixed = |run: &str| run.contains(|it: char| it.is_ascii_digit()) && run.contains(char::is_alphabetic);
    value.split(|it: char| !it.is_ascii_alphanumeric()).any(|run| run.len() >= length && is_mixed(run))
}

fn role_of(name: &str) -> Role {
    let name = name.to_ascii_lowercase();
    let last_word = name.rsplit(['_', '-', '.']).next().unwrap_or_default();
    if SETTING_WORDS.contains(&last_word) {
        Role::Setting
    } else if SECRET_MARKS.iter().any(|mark| name.contains(mark)) {
        Role::Secret
    } else {
        Role::Unknown
    }
}

/// Whether a refusal may show the name. What looks random may be a part of a secret that was taken for a name.
fn can_be_shown(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    is_plain && name.len() <= MAX_NAME_LENGTH && !has_random_run(name, LONG)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each needle as `NAME value`, sorted.
    fn found(content: &str) -> Vec<String> {
        let needles = of_file("file", content.as_bytes()).unwrap().needles;
        let shown = needles.iter().map(|it| format!("{} {}", it.label.name, it.value.expose_text().unwrap()));
        shown.collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn a_variable_is_read_however_it_was_saved() {
        for line in [
            "API_KEY=s3cr3t-value",
            "\u{feff}API_KEY=s3cr3t-value\r\n",
            "# a comment\n\nexport API_KEY=\"s3cr3t-value\" # another\nDEBUG=true",
            "A=1\r  export\tAPI_KEY = 's3cr3t-value'\r",
            "API_KEY=s3cr3t-value # it's a comment",
            "API_KEY=`s3cr3t-value`",
            "[default]\n; a comment\nAPI_KEY = s3cr3t-value",
            "service:\n  API_KEY: s3cr3t-value\n",
            "environment:\n  - API_KEY=s3cr3t-value\n",
            r#"{ "service": [{ "API_KEY": "s3cr3t-value", "port": 1 }] }"#,
            "EMPTY_VARIABLE_NAME=\nOTHER=\"open\nAPI_KEY=\"s3cr3t-value\"\n",
        ] {
            assert_eq!(found(line), ["API_KEY s3cr3t-value"], "{line}");
        }
    }

    #[test]
    fn each_reading_of_an_unclear_line_counts() {
        assert_eq!(found("DB_PASS=abcdefgh#ijk"), ["DB_PASS abcdefgh", "DB_PASS abcdefgh#ijk"]);
        assert_eq!(found(r#"DB_PASS="abc\"def\$ghi""#), [r#"DB_PASS abc"def$ghi"#, r#"DB_PASS abc\"def\$ghi"#]);
        assert_eq!(found(r"DB_PASS='abc'\''defghi'"), ["DB_PASS abc'defghi"]);
    }

    #[test]
    fn settings_and_common_values_do_not_count() {
        let settings = "DEBUG=true\nNODE_ENV=production\nDB_PASSWORD=postgres\nPIN_KEY=1234\nMODEL=made-up-model-4-20250929\n\
            TOKEN_URL=https://login.corp.example/oauth2/token\nKEY_FILE=/etc/app/signing.pem\nAPP=storefront\n\
            API_KEY=your-api-key-here\nTOKEN=${OTHER_TOKEN}\nSECRET=xxxxxxxxxxxx\nUSE_AUTH=false\nTZ=America/Los_Angeles\n\
            DATABASE_URL=postgres://postgres:postgres@localhost/app";
        assert_eq!(found(settings), [""; 0]);
        let weak = of_file("file", settings.as_bytes()).unwrap().weak;
        assert_eq!(Vec::from_iter(weak), ["API_KEY", "DB_PASSWORD", "PIN_KEY", "SECRET"]);
    }

    #[test]
    fn a_long_or_random_value_counts_under_any_name() {
        assert_eq!(found("A=correct horse battery\nB=x7Kp2mQ9"), ["A correct horse battery", "B x7Kp2mQ9"]);
        assert_eq!(found("APP_NAME=a1b2c3d4e5f6a7b8"), ["APP_NAME a1b2c3d4e5f6a7b8"]);
    }

    #[test]
    fn only_the_secret_parts_of_a_url_count() {
        assert_eq!(
            found("DB_URL=postgres://app:p%40ssw0rd!@db.example/app"),
            ["DB_URL p%40ssw0rd!", "DB_URL p@ssw0rd!"]
        );
        assert_eq!(found("DB_URL=postgres://app:tiny@db.example:5432/app"), ["DB_URL app:tiny@db.example"]);
        assert_eq!(found("HOOK=https://chat.example/hooks/a1b2c3d4e5f6a7b8?v=2"), ["HOOK a1b2c3d4e5f6a7b8"]);
        assert_eq!(found("https://me:s3cr3t-value@git.example\n"), ["file s3cr3t-value"]);
    }

    #[test]
    fn a_password_within_a_line_and_the_token_of_a_webhook_count_alone() {
        for (line, expected) in [
            ("machine git.example login me password s3cr3t-value", "file s3cr3t-value"),
            ("machine git.example\n  login me\n  password s3cr3t-value", "file s3cr3t-value"),
            ("db.example:5432:*:app:s3cr3t-value\nother:*:*:app:b", "file s3cr3t-value"),
            ("CONN=Server=db;User Id=app;Password=s3cr3t-value;", "CONN s3cr3t-value"),
            ("HOOK_URL=https://a.example/w/Qw_8x-Lk2_mZp-7Rt_yU3-nB", "HOOK_URL Qw_8x-Lk2_mZp-7Rt_yU3-nB"),
            (
                "PING_URL=https://a.example/3f9a1c2e-7b4d-4e8f-9a6b-1c2d3e4f5a6b",
                "PING_URL 3f9a1c2e-7b4d-4e8f-9a6b-1c2d3e4f5a6b",
            ),
        ] {
            assert!(found(line).contains(&expected.into()), "{line}");
        }
        assert_eq!(found("DOCS_URL=https://a.example/made-up-model-4-5-20250929"), [""; 0]);
    }

    #[test]
    fn a_secret_counts_without_the_syntax_around_it() {
        for line in [
            "api_key = Zq8vK2mXp4Lw ; production",
            "- \"API_KEY=Zq8vK2mXp4Lw\"",
            "export API_KEY=Zq8vK2mXp4Lw;",
            "export API_KEY=Zq8vK2mXp4Lw DEBUG=1",
            "declare -x API_KEY=\"Zq8vK2mXp4Lw\"",
            "API_KEY=\"${API_KEY:-Zq8vK2mXp4Lw}\"",
            "api_keys:\n  - Zq8vK2mXp4Lw",
            "machine git.example login me password \"Zq8vK2mXp4Lw\"",
            "# API_KEY=Zq8vK2mXp4Lw",
            "; token = Zq8vK2mXp4Lw",
            "# export PGPASSWORD=Zq8vK2mXp4Lw",
            "#  password: Zq8vK2mXp4Lw",
            "# PASSWORD: Zq8vK2mXp4Lw",
            "# apiKey: Zq8vK2mXp4Lw",
            "# api-key: Zq8vK2mXp4Lw",
            "DB_URL=jdbc:oracle:thin:me/Zq8vK2mXp4Lw@tcps://db:1522/app",
            "DB_URL=jdbc:oracle:thin:me/Zq8vK2mXp4Lw@db:1521/app",
            "#DB_URL='postgres://app:Zq8vK2mXp4Lw@db/app'",
            "DB_URL=app:Zq8vK2mXp4Lw@tcp(db:3306)/app",
            "DB_URL=app:Zq8vK2mXp4Lw@db:5432",
            "DB_URL=oracle+cx_oracle://me:Zq8vK2mXp4Lw@db/app",
            "DB_URL=postgres://app:Zq8vK2mXp4Lw@db/app?options=-c search_path=x",
        ] {
            let found = found(&format!("DEBUG=1\n{line}\n"));
            assert!(found.iter().any(|needle| needle.ends_with(" Zq8vK2mXp4Lw")), "{line}: {found:?}");
        }
    }

    #[test]
    fn examples_and_settings_in_comments_defaults_and_addresses_do_not_count() {
        for line in [
            "# API_KEY=paste-the-key-from-the-portal",
            "# DB_URL=postgres://user:password1@localhost/app",
            "# See: https://blog.example/@someone/env-files-8f3a2b1c9d4e?from=readme",
            "# JWT_KEY_CURVE=secp256k1",
            "# CLOUD_KEY_ID=MADEUP7FODNN7EXAMPLE",
            "#TOKEN=",
            "AUTH_METHOD=${AUTH_METHOD:-internal}",
            "TOKEN_TTL=${TOKEN_TTL:-3600}",
            "AUTH_ADDR=${AUTH_HOST:-localhost}:${AUTH_PORT:-9999}",
            "SIP_URI=sip:conference@pbx.example:5060",
            "DB_URL=jdbc:oracle:thin:@localhost:1521/app",
        ] {
            let values = of_file("file", format!("DEBUG=1\n{line}").as_bytes()).unwrap();
            assert!(values.needles.is_empty() && values.weak.is_empty(), "{line}");
        }
        let found = found("OPTIONS=--enable-source-maps --heap=4096\nhosts:\n  - host.docker.internal");
        assert!(!found.contains(&"OPTIONS --enable-source-maps".into()), "{found:?}");
        assert!(!found.contains(&"file host.docker.internal".into()), "{found:?}");
    }

    #[test]
    fn a_weak_value_is_named_though_a_strong_one_is_commented_out() {
        let values = of_file("file", b"# DB_PASSWORD=Zq8vK2mXp4Lw\nDB_PASSWORD=tiny").unwrap();
        assert_eq!((values.needles.len(), Vec::from_iter(values.weak)), (1, vec!["DB_PASSWORD".into()]));
    }

    #[test]
    fn a_file_of_one_value_is_named_by_the_file() {
        for value in ["s3cr3t-value", "bWFkZS11cC12YWx1ZQ==", "pa=ssw0rd", "#s3cr3t-value", "two plain words"] {
            assert_eq!(found(&format!("{value}\r\n")), [format!("file {value}")]);
        }
        assert_eq!(of_file("file", b"\x30\x82\x00\x01\x02\xff\x04\x05").unwrap().needles.len(), 1);
    }

    #[test]
    fn the_lines_of_a_private_key_count_and_those_of_a_certificate_do_not() {
        let block =
            |kind: &str, line: &str| format!("-----BEGIN {kind}-----\n{line}1\n{line}2\nAA==\n-----END {kind}-----\n");
        let pem = block("CERTIFICATE", "publicPublicPublic") + &block("PRIVATE KEY", "hiddenHiddenHidden");
        let lines = |name: &str| [1, 2].map(|number| format!("{name} hiddenHiddenHidden{number}"));
        assert_eq!(found(&pem), lines("file"));
        assert_eq!(found(&format!("A=1\nTLS=\"{pem}\"\nB=2")), lines("TLS"));
        assert_eq!(found(&format!("TLS={}", pem.replace('\n', "\\n"))), lines("TLS"));
        assert_eq!(found(&format!("GCP='{}'", serde_json::json!({ "private_key": pem }))), lines("GCP"));
    }

    #[test]
    fn another_encoding_is_named_as_the_cause() {
        let error = |content: &[u8]| of_file("file", content).err().unwrap().0;
        assert!(error(b"\xff\xfeA\0=\0").contains("UTF-16"));
        assert!(error(b"DB_PASS=s3cr3t-value\r\nA\0=\x001\0\r\0\n\0").contains("UTF-16"));
        assert!(error(b"DB_PASS=na\xefve-value\n").contains("UTF-8"));
        assert_eq!(of_file("file", b"# na\xefve\nDB_PASS=s3cr3t-value\n").unwrap().needles.len(), 1);
    }
}
