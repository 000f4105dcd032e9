//! Each mistake gets a message with its place and its cause, and never with a key.

use crate::load;

const SITE: &str = "[providers.site]\nhosts = ['site.test']\n";
const OPEN: &str = "[providers.site]\nhosts = ['site.test']\nallow = ['GET /**']\n";

/// The fault is on the last line.
#[track_caller]
fn assert_named(text: &str, cause: &str) {
    let error = load(text).map(drop).expect_err(text);
    let place = format!("keyweir.toml:{}:", text.lines().count());
    assert!(error.starts_with(&place) && error.contains(cause), "{text}\n\n{error}");
}

#[test]
fn an_unknown_key_shows_its_line_and_the_nearest_known_one() {
    for text in [format!("{SITE}alow = ['GET /']\n"), format!("\u{feff}{SITE}alow = ['GET /']\n").replace('\n', "\r\n")]
    {
        let expected =
            "keyweir.toml:3:1: unknown key `alow`; did you mean `allow`?\n    3 | alow = ['GET /']\n      | ^";
        assert_eq!(load(text).unwrap_err(), expected);
    }
}

#[test]
fn mistakes_in_hosts() {
    for (hosts, cause) in [
        ("['https://api.site.test/v1']", "a URL where a host belongs: write \"api.site.test\""),
        ("['a.test, b.test']", "several hosts"),
        ("['.site.test']", "\"*.site.test\""),
        ("['api-*.site.test']", "`*` stands only at the start"),
        ("['10.0.0.0/8']", "a network where a host belongs"),
        ("['b\u{fc}cher.test']", "xn--"),
        ("['127.1']", "four decimal numbers"),
        ("['2001:db8::1']", "in brackets"),
        ("['site.test:https']", "a port is a number"),
        ("'site.test'", "expected a list"),
        ("[\u{201c}site.test\u{201d}]", "curly quote"),
    ] {
        assert_named(&format!("[providers.site]\nallow = ['GET /**']\nhosts = {hosts}"), cause);
    }
    assert_named(&format!("{OPEN}[providers.twin]\nallow = ['GET /']\nhosts = ['SITE.test']"), "both name site.test");
}

#[test]
fn mistakes_in_rules() {
    for (rule, cause) in [
        ("/v1/**", "a method and a path"),
        ("GET https://site.test/v1", "a URL where a path belongs"),
        ("GET v1/items", "write \"GET /v1/items\""),
        ("GET,POST /v1", "one method"),
        ("ANY /v1", "`*` for any"),
        ("DELTE /v1", "did you mean `DELETE`?"),
        ("GET /v1?page=1", "the path alone"),
        ("GET /v1/{id}", "write `*` in place of `{id}`"),
        ("GET /v1/:id", "write `*` in place of `:id`"),
        ("GET /v1**", "between slashes"),
        ("GET /v1/../v2", "no `.` or `..`"),
    ] {
        assert_named(&format!("{OPEN}deny = ['{rule}']"), cause);
    }
}

#[test]
fn mistakes_in_settings() {
    assert_named(&format!("{OPEN}include = ['more.toml']"), "belongs at the top");
    assert_named("[listen]\nproxy = 'localhost:3128'", "127.0.0.1:3128");
    let running = |command| format!("{OPEN}inject = ['bearer']\nenv = ['KEY']\nsecret = \"exec:{command}\"");
    for command in ["cat keys | head -1", "cat ~/key", "cat $HOME/key", "get key 2>/dev/null"] {
        assert_named(&running(command), "no shell runs");
    }
    for command in ["sh -c 'cat ~/keys | head -1'", "cut -d '|' -f 2 keys"] {
        load(running(command)).unwrap();
    }
}

#[test]
fn settings_that_could_not_take_effect() {
    for (before, last, cause) in [
        (SITE, "mode = 'passthrough'\nsecret = 'env:KEY'", "reads no request"),
        (SITE, "mode = 'passthrough'\ndeny = ['* /admin']", "reads no request"),
        (SITE, "mode = 'passthrough'\nask = ['* /admin']", "`ask` could not be applied"),
        (SITE, "mode = 'pass-through'", "did you mean `passthrough`?"),
        (OPEN, "secret = 'env:KEY'", "say where the secret goes"),
        (OPEN, "inject = ['bearer']\nsecret = 'env:KEY'", "name a variable in `env`"),
        (OPEN, "secret = 'env:$KEY'", "without `$`"),
        (OPEN, "keep_tools = ['x']", "needs the `dialect`"),
        ("", "[providers.db]\nmode = 'tcp'\nhosts = ['db.test']", "each host has a port"),
        ("", "[providers.Anthropic]", "did you mean `anthropic`?"),
        ("", "[profiles.a]\nproviders = ['opnai']", "did you mean `openai`?"),
        ("", "include = ['absent.toml']", "there is no file"),
        ("", "version = 2", "reads version 1"),
        ("", "[limits]\nfirst_byte = '0s'", "does not mean \"no limit\""),
        ("", "[limits]\nconnect = '30'", "with its unit"),
        ("", "[limits]\nbody = '1.5GiB'", "a whole size"),
        ("", "[upstream]\nproxy = 'proxy.test:8080'", "starts with https:// or http://"),
    ] {
        assert_named(&format!("{before}{last}"), cause);
    }
}

#[test]
fn a_package_with_its_version_is_not_taken_for_a_login() {
    for package in ["left-pad@1.3.0", "left-pad@^2"] {
        let error = load(format!("{OPEN}packagess = ['{package}']")).unwrap_err();
        assert!(error.contains(package), "{error}");
    }
}

#[test]
fn a_pasted_key_is_not_repeated() {
    const KEY: &str = "sk-madeUp0123456789abcdefgh";
    for line in [
        format!("secret = '{KEY}'"),
        format!("secret = {KEY}"),
        format!("secret = 'env:{KEY}'"),
        format!("secret: '{KEY}'"),
        format!("api_key = '{KEY}'"),
        format!("env = ['NAME={KEY}']"),
        format!("inject = ['Bearer {KEY}']"),
        format!("mode = '{KEY}'"),
        format!("mode = '{KEY}' # {}", "long ".repeat(1000)),
        format!("{KEY} = 1"),
        "password = 'madeUp'".into(),
        "base_url = 'https://name:madeUp@site.test'".into(),
        "base_url = 'madeUp@192.0.2.1'".into(),
        "base_url = 'madeUp@163.test'".into(),
        "base_url = 'name:madeUp@1.2'".into(),
        "[upstream]\nproxy = 'http://name:madeUp@proxy.test'".into(),
    ] {
        let error = load(format!("{OPEN}{line}")).unwrap_err();
        assert!(error.starts_with("keyweir.toml:") && !error.contains("madeUp") && error.len() < 1000, "{error}");
    }
}
