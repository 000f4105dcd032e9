use std::io::Write;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use keyweir_config::key_patterns::KEY_PATTERNS;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::json;

use super::*;

const VALUES: [(&str, &str); 4] = [
    ("WORD_KEY", "made/up+Key_0123456789abcdef=="),
    ("SHORT_KEY", "b7Kp2mQ9"),
    ("ODD_PASS", "a \"naïve\" 🦀 %41\\n pass'"),
    ("LINES_KEY", "first\nsecond"),
];
const RANDOM: &str = "m4DeUp0T1x2Y3z5A6b7C8d9EfGhIjKlN";

type Encoding = fn(&[u8]) -> Vec<u8>;

const ENCODINGS: [Encoding; 10] = [
    |text| text.into(),
    |text| BASE64_STANDARD.encode(text).into(),
    |text| BASE64_URL_SAFE_NO_PAD.encode(text).into(),
    |text| BASE64_STANDARD.encode(text).as_bytes().chunks(64).collect::<Vec<_>>().join(&b"\r\n"[..]),
    |text| hex::encode(text).as_bytes().chunks(60).collect::<Vec<_>>().join(&b'\n'),
    |text| hex::encode_upper(text).into(),
    |text| percent_encode(text, NON_ALPHANUMERIC).to_string().into(),
    |text| text.iter().flat_map(|byte| format!("%{byte:02x}").into_bytes()).collect(),
    |text| json!(String::from_utf8_lossy(text)).to_string().replace('/', "\\/").into(),
    |text| String::from_utf8_lossy(text).encode_utf16().flat_map(|it| format!("\\u{it:04X}").into_bytes()).collect(),
];

fn search_for(values: &[(&str, &str)]) -> Search {
    let file: serde_json::Map<_, _> = values.iter().map(|(name, value)| (name.to_string(), json!(value))).collect();
    let finder = Finder::of_file("file", json!(file).to_string().as_bytes()).unwrap();
    Search::new(vec![finder.into()], true, Vec::new(), Vec::new())
}

fn name_in(search: &Search, text: impl AsRef<[u8]>) -> Option<String> {
    search.find(text.as_ref()).map(|leak| match leak {
        Leak::Value(label) => label.name,
        Leak::Pattern { name, .. } => name.into(),
    })
}

fn random(length: usize) -> String {
    RANDOM.chars().cycle().take(length).collect()
}

fn gzip(text: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(&text.repeat(3)).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_value_is_found_under_any_two_encodings_and_at_any_offset() {
    let token = format!("ghp_{}", random(36));
    for (name, value) in VALUES.into_iter().chain([("github-token", token.as_str())]) {
        let search = if value == token { search_for(&[]) } else { search_for(&[(name, value)]) };
        for (number, (inner, outer)) in ENCODINGS.iter().flat_map(|a| ENCODINGS.map(|b| (a, b))).enumerate() {
            let plain = format!("{}\n{value} and so on", "x".repeat(20 + number % 7));
            let text = [b"a/b=", &outer(&inner(plain.as_bytes()))[..], b"&c"].concat();
            assert_eq!(name_in(&search, &text).as_deref(), Some(name), "{}", String::from_utf8_lossy(&text));
        }
    }
}

/// The common escapes are undone only where they can matter: in a value, or at the end of a wrapped line.
#[test]
fn a_value_is_found_in_json_within_json() {
    let long = random(90);
    for value in ["a\ttab in it", "a\rreturn in it", "a\"quote in it", "a\\backslash in it", VALUES[3].1, &long] {
        let search = search_for(&[("A_KEY", value)]);
        for encode in ENCODINGS {
            let mut text = String::from_utf8(encode(value.as_bytes())).unwrap();
            for _ in 0..3 {
                text = json!(text).to_string();
                assert_eq!(name_in(&search, &text).as_deref(), Some("A_KEY"), "{text}");
            }
        }
    }
}

#[test]
fn a_value_is_found_in_a_form_in_sql_in_lower_case_and_in_gzip() {
    let search = search_for(&VALUES);
    let odd = VALUES[2].1;
    let texts = [
        form_urlencoded::byte_serialize(odd.as_bytes()).collect::<String>().into_bytes(),
        odd.replace('\'', "''").into(),
        b"b7kp2mq9.example".into(),
        b"like '%b7Kp2mQ9%'".into(),
        [b"--boundary\r\n\r\n", &gzip(odd.as_bytes())[..]].concat(),
        BASE64_STANDARD.encode(gzip(odd.as_bytes())).into(),
        [&vec![b' '; WINDOW - 3][..], odd.as_bytes()].concat(),
    ];
    for (number, text) in texts.iter().enumerate() {
        assert!(search.find(text).is_some(), "{number}");
    }
}

/// What may be unpacked of one text is limited, so nothing may be unpacked again at each depth.
#[test]
fn packed_data_in_escaped_quotes_hides_no_later_secret() {
    let harmless = BASE64_STANDARD.encode(gzip(&b"the same line of a log\n".repeat(5000)));
    let text = [format!("say \\\"{harmless}\\\"  ").as_bytes(), &gzip(VALUES[0].1.as_bytes())].concat();
    assert_eq!(name_in(&search_for(&VALUES[..1]), text).as_deref(), Some(VALUES[0].0));
}

#[test]
fn a_gzip_file_is_searched_to_its_end_also_as_a_stream() {
    let search = Arc::new(search_for(&VALUES[..1]));
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    write!(encoder, "{}{}", "the same line of a log\n".repeat(50_000), VALUES[0].1).unwrap();
    let file = encoder.finish().unwrap();
    assert!(search.find(&file).is_some());
    let mut stream = StreamSearch::new(search);
    let mut pieces = [&file[..1]].into_iter().chain(file[1..].chunks(500));
    assert!(pieces.any(|piece| stream.push(Bytes::copy_from_slice(piece), false).is_err()));
}

#[test]
fn a_part_of_a_value_is_not_found() {
    let search = search_for(&VALUES);
    for (_, value) in VALUES {
        assert_eq!(name_in(&search, &value.as_bytes()[1..]), None);
        assert_eq!(name_in(&search, &value.as_bytes()[..value.len() - 1]), None);
    }
}

#[test]
fn every_pattern_finds_a_key_of_its_shape() {
    let hex = |length: usize| "0123456789abcdef".repeat(4)[..length].to_owned();
    let keys = [
        ("private-key", format!("MIIEpAIBAAKCAQEA{}", random(48))),
        ("openssh-private-key", format!("b3BlbnNzaC1rZXktdjEAAAAA{}", random(46))),
        ("age-key", format!("AGE-SECRET-KEY-1{}", random(58).to_uppercase())),
        ("anthropic-key", format!("sk-ant-api03-{}", random(95))),
        ("openai-key", format!("sk-proj-{}", random(100))),
        ("openrouter-key", format!("sk-or-v1-{}", hex(64))),
        ("deepseek-key", format!("sk-{}", hex(32))),
        ("xai-key", format!("xai-{}", random(80))),
        ("groq-key", format!("gsk_{}", random(52))),
        ("perplexity-key", format!("pplx-{}", random(48))),
        ("huggingface-token", format!("hf_{}", random(34))),
        ("replicate-token", format!("r8_{}", random(37))),
        ("github-token", format!("github_pat_{}_{}", random(22), random(59))),
        ("gitlab-token", format!("glpat-{}", random(20))),
        ("npm-token", format!("npm_{}", random(36))),
        ("pypi-token", format!("pypi-AgE{}", random(150))),
        ("rubygems-key", format!("rubygems_{}", hex(48))),
        ("docker-token", format!("dckr_pat_{}", random(27))),
        ("aws-access-key", format!("AKIA{}", random(16).to_uppercase())),
        ("bedrock-key", format!("bedrock-api-key-{}", random(200))),
        ("google-api-key", format!("AIza{}", random(35))),
        ("google-oauth", format!("GOCSPX-{}", random(28))),
        ("azure-storage-key", format!("AccountKey={}==", random(86))),
        ("digitalocean-token", format!("dop_v1_{}", hex(64))),
        ("vault-token", format!("hvs.{}", random(90))),
        ("tailscale-key", format!("tskey-auth-{}-{}", random(12), random(32))),
        ("slack-token", format!("xoxb-1234567890-1234567890-{}", random(24))),
        ("slack-webhook", format!("https://hooks.slack.com/services/T0000001/B0000002/{}", random(24))),
        ("stripe-key", format!("sk_live_{}", random(24))),
        ("sendgrid-key", format!("SG.{}.{}", random(22), random(43))),
        ("shopify-token", format!("shpat_{}", hex(32))),
        ("linear-key", format!("lin_api_{}", random(40))),
        ("notion-token", format!("ntn_12345678901{}", random(35))),
    ];
    assert_eq!(keys.len(), KEY_PATTERNS.len());
    let search = search_for(&[]);
    for (name, key) in keys {
        for text in [key.clone(), format!("KEY={key}\n"), json!(format!("a line\n{key}\n")).to_string()] {
            assert_eq!(name_in(&search, &text).as_deref(), Some(name), "{text}");
        }
    }
}

#[test]
fn examples_signed_links_and_ordinary_words_match_no_pattern() {
    let search = search_for(&[]);
    for text in [
        "AKIAIOSFODNN7EXAMPLE".into(),
        format!("ghp_{}", "x".repeat(36)),
        format!("?X-Amz-Credential=AKIA{}%2F20270101%2Fus-east-1", random(16).to_uppercase()),
        "/task-0123456789abcdef0123456789abcdef".into(),
        "-----BEGIN RSA PRIVATE KEY-----".into(),
        format!("sk-ant-api03-{}KeyweirPlaceholder00", random(28)),
    ] {
        assert_eq!(name_in(&search, &text), None, "{text}");
    }
}

#[test]
fn a_placeholder_never_matches_and_hides_no_key_beside_it() {
    let token = format!("sk-proj-{}", random(120));
    let texts =
        json!({ "token": token, "refresh_token": "r-1", "account": "", "aws_key_id": "k-1", "aws_secret": "s-1" });
    let placeholder: Placeholder = serde_json::from_value(texts).unwrap();
    let finder = Finder::of_file("file", format!("A_KEY={token}").as_bytes()).unwrap();
    let search = Search::new(vec![finder.into()], true, vec![placeholder.into()], Vec::new());
    for encode in ENCODINGS {
        assert_eq!(name_in(&search, encode(format!("user:{token}").as_bytes())), None);
    }
    assert_eq!(name_in(&search, format!("{token}npm_{}", random(36))).unwrap(), "npm-token");
}

#[test]
fn masking_leaves_the_rest_readable() {
    let search = search_for(&VALUES[..2]);
    let encoded = BASE64_STANDARD.encode("b7Kp2mQ9");
    assert_eq!(search.mask_text("no rule allows /é/b7Kp2mQ9/c"), "no rule allows /é/[secret]/c");
    assert_eq!(search.mask_text(&format!("{encoded}.site.example")), "[secret].site.example");
    assert_eq!(search.mask_text(&format!("/a/{}", VALUES[0].1)), "/[secret]");
    let mask = |body: &[u8], is_cut| search.mask_body(body, "", is_cut);
    assert_eq!(mask(format!(r#"{{"a":"{encoded}"}}"#).as_bytes(), false).unwrap(), br#"{"a":"[secret]****"}"#);
    assert_eq!(mask(b"it is b7Kp", true).unwrap(), b"it is ****");
    assert_eq!(mask(b"it is b7Kp", false), None);
    assert!(mask(&gzip(b"b7Kp2mQ9"), false).unwrap().starts_with(b"[secret]*"));
}

#[test]
fn a_compressed_body_or_message_with_a_secret_is_masked_whole() {
    let search = search_for(&VALUES[..2]);
    for (text, is_masked) in [("b7Kp2mQ9 ", true), ("harmless ", false)] {
        let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
        std::io::Write::write_all(&mut encoder, text.repeat(50).as_bytes()).unwrap();
        let packed = encoder.finish().unwrap();
        let messages = [b"\0\0\0\0\x02hi\x01", &(packed.len() as u32).to_be_bytes()[..], &packed].concat();
        for (body, encoding) in [(&packed, "deflate"), (&packed, "identity, deflate"), (&messages, "")] {
            let masked = search.mask_body(body, encoding, false);
            assert_eq!(masked.is_some(), is_masked, "{text} {encoding}");
            assert!(masked.is_none_or(|masked| masked.starts_with(b"[secret]*") && masked.ends_with(b"**")));
        }
    }
}

#[test]
fn a_renewed_search_keeps_its_first_values_and_does_not_grow() {
    let finder_of = |index: usize| search_for(&VALUES[index..=index]).finders.remove(0);
    let newest = finder_of(2);
    let renewed = search_for(&VALUES[..1]).renewed(finder_of(1)).unwrap().renewed(newest.clone()).unwrap();
    assert_eq!([0, 1, 2].map(|index| renewed.find(VALUES[index].1.as_bytes()).is_some()), [true, false, true]);
    assert!(renewed.renewed(newest).is_none());
}

#[test]
fn a_stream_of_lines_is_not_held_up() {
    let mut stream = StreamSearch::new(search_for(&VALUES[..2]).into());
    for line in ["ping\n", "{\"a\":1}\r\n", "two words "] {
        assert_eq!(stream.push(line.into(), false).unwrap(), line);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_byte_of_a_value_leaves_a_stream_wherever_it_is_cut(
        value in 0..VALUES.len(),
        encoding in 0..ENCODINGS.len(),
        before in prop_oneof![0..100_usize, 2 * REACH - 100..2 * REACH + 100],
        sizes in prop::collection::vec(1..40_usize, 1..9),
    ) {
        let search = Arc::new(search_for(&VALUES[value..=value]));
        let send = |text: Vec<u8>| {
            let (mut rest, mut stream, mut left) = (Bytes::from(text), StreamSearch::new(search.clone()), Vec::new());
            for size in sizes.iter().cycle() {
                let piece = rest.split_to(rest.len().min(*size));
                match stream.push(piece, rest.is_empty()) {
                    Ok(passed) => left.extend(passed),
                    Err(_) => return Err(left),
                }
                if rest.is_empty() {
                    break;
                }
            }
            Ok(left)
        };
        let around = |text: &str| [&vec![b'.'; before][..], &ENCODINGS[encoding](text.as_bytes()), b" end"].concat();
        prop_assert!(send(around(VALUES[value].1)).is_err_and(|left| left.len() <= before + 1));
        prop_assert_eq!(send(around("harmless words")), Ok(around("harmless words")));
    }
}
