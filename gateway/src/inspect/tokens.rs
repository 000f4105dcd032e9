//! Masks the well-known shapes of tokens in a workload's text.
//!
//! A workload may hold tokens that the gateway does not know, and some APIs take them in the path. A shape needs a
//! vendor's own marker, so hashes and ids stay readable.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use keyweir_config::host::Host;
use percent_encoding::percent_decode_str;

/// What stands in place of a token.
pub const MASK: &str = "[token]";

/// The longest text that `#` or `*` in a marker stands for. It keeps the search linear.
const MAX_WILDCARD_LENGTH: usize = 512;
/// No token is shorter, with its marker. Many hosts, paths and names of models are.
const MIN_TOKEN_LENGTH: usize = 16;

/// A kind of token: a marker, followed by a secret.
struct Shape {
    /// `#` stands for a number and `*` for a word. The mask starts at `|`, or else after the marker.
    marker: &'static str,
    /// The secret starts with at least `min_length` bytes of this alphabet.
    alphabet: fn(u8) -> bool,
    min_length: usize,
}

const fn shape(marker: &'static str, alphabet: fn(u8) -> bool, min_length: usize) -> Shape {
    Shape { marker, alphabet, min_length }
}

const SHAPES: &[Shape] = &[
    // Telegram's bots.
    shape("bot#:", is_base64url, 30),
    shape("#:|AA", is_base64url, 30),
    // Slack's webhooks and response URLs.
    shape("services/T*/B*/", is_alphanumeric, 20),
    shape("workflows/T*/A*/#/", is_alphanumeric, 20),
    shape("triggers/T*/#/", is_alphanumeric, 20),
    shape("triggers/E*/#/", is_alphanumeric, 20),
    shape("commands/T*/#/", is_alphanumeric, 20),
    shape("actions/T*/#/", is_alphanumeric, 20),
    // Discord's webhooks.
    shape("webhooks/#/", is_base64url, 40),
    shape("interactions/#/", is_base64url, 40),
    // The webhooks of Teams, with and without a signature, and of Zapier, IFTTT and Feishu.
    shape("IncomingWebhook/|*/*/", is_base64url, 16),
    shape("IncomingWebhook/", is_base64url, 32),
    shape("hooks/catch/#/", is_alphanumeric, 5),
    shape("with/key/", is_base64url, 20),
    shape("bot/v2/hook/", is_base64url, 32),
    // A JSON Web Token, signed or encrypted.
    shape("eyJ|*.*.", is_base64url, 16),
    shape("eyJ|*.eyJ", is_dotted, 8),
    shape("eyJ|*..", is_dotted, 32),
    // Model providers.
    shape("sk-", is_alphanumeric, 20),
    shape("sk-ant-", is_base64url, 24),
    shape("sk-proj-", is_base64url, 24),
    shape("sk-svcacct-", is_base64url, 24),
    shape("sk-admin-", is_base64url, 24),
    shape("sk-or-v1-", is_alphanumeric, 24),
    shape("xai-", is_alphanumeric, 40),
    shape("gsk_", is_alphanumeric, 40),
    shape("pplx-", is_alphanumeric, 40),
    shape("hf_", is_alphanumeric, 30),
    shape("r8_", is_alphanumeric, 30),
    // Code hosts and registries.
    shape("ghp_", is_alphanumeric, 30),
    shape("gho_", is_alphanumeric, 30),
    shape("ghu_", is_alphanumeric, 30),
    shape("ghs_", is_alphanumeric, 30),
    shape("ghr_", is_alphanumeric, 30),
    shape("github_pat_", is_base64url, 30),
    shape("glpat-", is_base64url, 20),
    shape("glptt-", is_base64url, 20),
    shape("gldt-", is_base64url, 20),
    shape("glrt-", is_base64url, 20),
    shape("npm_", is_alphanumeric, 30),
    shape("pypi-|AgE", is_base64url, 40),
    shape("dckr_pat_", is_base64url, 20),
    // Clouds.
    shape("AKIA", is_alphanumeric, 16),
    shape("ASIA", is_alphanumeric, 16),
    shape("AIza", is_base64url, 30),
    shape("GOCSPX-", is_base64url, 24),
    shape("ya29.", is_dotted, 30),
    shape("dop_v1_", is_alphanumeric, 40),
    shape("hvs.", is_base64url, 24),
    // Slack, Stripe, SendGrid, Shopify, Linear and Notion.
    shape("xoxb-", is_base64url, 20),
    shape("xoxp-", is_base64url, 20),
    shape("xoxa-", is_base64url, 20),
    shape("xoxe-", is_base64url, 20),
    shape("xapp-", is_base64url, 30),
    shape("sk_live_", is_alphanumeric, 16),
    shape("sk_test_", is_alphanumeric, 16),
    shape("rk_live_", is_alphanumeric, 16),
    shape("rk_test_", is_alphanumeric, 16),
    shape("whsec_", is_alphanumeric, 24),
    shape("SG.|*.", is_base64url, 40),
    shape("shpat_", is_alphanumeric, 32),
    shape("lin_api_", is_alphanumeric, 32),
    shape("ntn_", is_alphanumeric, 40),
];

/// For each byte, the shapes that can start with it. Most words of a path are then compared with none.
static BY_FIRST_BYTE: LazyLock<Vec<Vec<&Shape>>> = LazyLock::new(|| {
    let starting_with = |byte| SHAPES.iter().filter(|shape| shape.can_start_with(byte)).collect();
    (0..=u8::MAX).map(starting_with).collect()
});

/// The text with [`MASK`] in place of each token. It is percent-decoded only if its escapes hid a token.
pub fn mask(text: &str) -> Cow<'_, str> {
    if text.len() < MIN_TOKEN_LENGTH {
        return text.into();
    }
    let decoded = percent_decode_str(text).decode_utf8_lossy();
    let tokens = find_tokens(&decoded);
    // A workload must not be able to hide a destination by giving it a name that looks like a token.
    if tokens.is_empty() || is_host_name(text) {
        return text.into();
    }
    let as_written = replace(text, &find_tokens(text));
    let as_decoded = replace(&decoded, &tokens);
    let escapes_hide_nothing = percent_decode_str(&as_written).decode_utf8_lossy() == as_decoded;
    if escapes_hide_nothing { as_written.into() } else { as_decoded.into() }
}

fn find_tokens(text: &str) -> Vec<Range<usize>> {
    let bytes = text.as_bytes();
    let mut tokens = Vec::new();
    let mut position = 0;
    while let Some(&first) = bytes.get(position) {
        let rest = &bytes[position..];
        match BY_FIRST_BYTE[usize::from(first)].iter().find_map(|shape| shape.secret_in(rest)) {
            Some(secret) => {
                tokens.push(position + secret.start..position + secret.end);
                position += secret.end;
            }
            // A token starts where a word does.
            None => position += run_length(rest, is_alphanumeric).max(1),
        }
    }
    tokens
}

fn replace(text: &str, tokens: &[Range<usize>]) -> String {
    let mut masked = String::new();
    let mut copied = 0;
    for token in tokens {
        masked.extend([&text[copied..token.start], MASK]);
        copied = token.end;
    }
    masked + &text[copied..]
}

fn is_host_name(text: &str) -> bool {
    text.contains('.') && text.parse::<Host>().is_ok_and(|host| host.bare() == text)
}

impl Shape {
    fn can_start_with(&self, byte: u8) -> bool {
        if self.marker.starts_with('#') { byte.is_ascii_digit() } else { self.marker.as_bytes().starts_with(&[byte]) }
    }

    /// Where the secret is, if `text` starts with a token of this shape.
    fn secret_in(&self, text: &[u8]) -> Option<Range<usize>> {
        let mut position = 0;
        let mut mask_start = None;
        for symbol in self.marker.bytes() {
            let rest = &text[position..text.len().min(position + MAX_WILDCARD_LENGTH)];
            let length = match symbol {
                b'|' => {
                    mask_start = Some(position);
                    continue;
                }
                b'#' => run_length(rest, |byte| byte.is_ascii_digit()),
                b'*' => run_length(rest, is_base64url),
                literal => usize::from(rest.first() == Some(&literal)),
            };
            if length == 0 {
                return None;
            }
            position += length;
        }
        let secret = &text[position..];
        if run_length(secret, self.alphabet) < self.min_length {
            return None;
        }
        let length = run_length(secret, |byte| (self.alphabet)(byte) || is_base64url(byte));
        Some(mask_start.unwrap_or(position)..position + length)
    }
}

fn run_length(text: &[u8], belongs: impl Fn(u8) -> bool) -> usize {
    text.iter().take_while(|byte| belongs(**byte)).count()
}

fn is_alphanumeric(byte: u8) -> bool {
    byte.is_ascii_alphanumeric()
}

fn is_base64url(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_'
}

fn is_dotted(byte: u8) -> bool {
    is_base64url(byte) || byte == b'.'
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "madeUp0123456789madeUp0123456789madeUp0123456789";

    #[test]
    fn tokens_are_masked_and_the_text_around_them_stays() {
        for (text, masked) in [
            ("/bot123456789:AA$/getMe", "/bot123456789:[token]/getMe"),
            ("/file/bot123456789%3AAA$/a.jpg", "/file/bot123456789:[token]/a.jpg"),
            ("/services/T0001/B0002/$", "/services/T0001/B0002/[token]"),
            ("/api/v10/webhooks/123456/$-x_y/slack", "/api/v10/webhooks/123456/[token]/slack"),
            ("/webhookb2/a@b/IncomingWebhook/$/0a-1b/V2$", "/webhookb2/a@b/IncomingWebhook/[token]"),
            ("/verify/eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.$/next", "/verify/eyJ[token]/next"),
            ("/a%2Fb/é/ghp_$.json", "/a%2Fb/é/ghp_[token].json"),
            ("/a%2F%67hp_$", "/a/ghp_[token]"),
            ("no rule allows /sk-ant-api03-$ or key=AIza$", "no rule allows /sk-ant-[token] or key=AIza[token]"),
        ] {
            assert_eq!(mask(&text.replace('$', SECRET)), masked);
        }
    }

    #[test]
    fn every_shape_is_found() {
        for shape in SHAPES {
            let marker = shape.marker.replace('#', "12345").replace('*', "Ab1").replace('|', "");
            assert!(shape.marker.replace('|', "").len() + shape.min_length >= MIN_TOKEN_LENGTH, "{marker}");
            let text = format!("/x/{marker}{SECRET}/y");
            assert!(mask(&text).ends_with("[token]/y"), "{text}");
        }
    }

    #[test]
    fn hashes_ids_words_and_hosts_stay_readable() {
        for text in [
            "/repos/a/b/commits/9fceb02d0ae598e95dc970b74767f19372d61af8",
            "/v2/app/blobs/sha256:aa86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
            "/webhooks/12/550e8400-e29b-41d4-a716-446655440000",
            "/v1/batches/msgbatch_01XFDUDYJgAACzvnptvVoYEL",
            "/simple/sk-learn-extras-for-time-series-and-more/",
            "/task-0123456789abcdef0123456789abcdef",
            "/files/hf_transfer-0.1.9-cp38-abi3-manylinux_2_17_x86_64.whl",
            "/images/eyJidWNrZXQiOiJwaG90b3MiLCJrZXkiOiJhIn0.png",
            "/a%2Fb%20c%ff",
            "sk-0123456789abcdef0123456789.example",
        ] {
            assert!(matches!(mask(text), Cow::Borrowed(_)), "{text}");
        }
    }
}
