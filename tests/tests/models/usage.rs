//! Token counts, as the audit log has them.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;

use super::*;

const PROVIDERS: &str = "[providers.anthropic]\n[providers.openai]\nsecret = 'env:OTHER_KEY'\n\
                         [providers.gemini]\nsecret = 'env:OTHER_KEY'\n[providers.openrouter]\nsecret = 'env:OTHER_KEY'\n\
                         [providers.bedrock]\nsecret = 'env:OTHER_KEY'\ninject = ['bearer']\n";
const BEDROCK: &str = "bedrock-runtime.us-east-1.amazonaws.com/model/m";

type Case = (String, Vec<(&'static str, &'static str)>, Vec<u8>);

/// Each has 10 tokens of new input, 20 of output, 30 read from a cache, and none written.
fn replies() -> Vec<Case> {
    let json = |url: &str, body: Value| {
        (url.to_owned(), vec![("content-type", "application/json")], body.to_string().into_bytes())
    };
    let events = |url: &str, events: &[Value]| (url.to_owned(), SSE.into(), sse(events).into_bytes());
    let frames = |action: &str, frames: &[Vec<u8>]| (format!("{BEDROCK}/{action}"), AWS_EVENTS.into(), frames.concat());
    let chunk = |event: Value| aws_event("chunk", &json!({ "bytes": BASE64_STANDARD.encode(event.to_string()) }));
    let anthropic = json!({ "input_tokens": 10, "output_tokens": 20, "cache_read_input_tokens": 30 });
    let start =
        json!({ "message": { "usage": { "input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 30 } } });
    let so_far = |count: u64| json!({ "usage": { "output_tokens": count } });
    let parts = json!([{ "input_tokens": 6, "output_tokens": 15 }, { "input_tokens": 4, "output_tokens": 5, "cache_read_input_tokens": 30 }]);
    let responses = json!({ "input_tokens": 40, "output_tokens": 20, "input_tokens_details": { "cached_tokens": 30 } });
    let chat = json!({ "usage": { "prompt_tokens": 40, "completion_tokens": 20, "prompt_tokens_details": { "cached_tokens": 30 } } });
    let gemini = |out: u64| json!({ "usageMetadata": { "promptTokenCount": 40, "cachedContentTokenCount": 30, "candidatesTokenCount": out, "thoughtsTokenCount": 5 } });
    let converse = json!({ "usage": { "inputTokens": 10, "outputTokens": 20, "cacheReadInputTokens": 30 } });
    // What a model writes is not what the provider counts.
    let decoy = json!([{ "input": so_far(999), "text": "\"}]},\"usage\":{\"output_tokens\":999}" }]);
    let (messages, google) = ("api.anthropic.com/v1/messages", "generativelanguage.googleapis.com/v1/models/m");
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(chat.to_string().as_bytes()).unwrap();
    let counts = vec![("x-amzn-bedrock-input-token-count", "10"), ("x-amzn-bedrock-output-token-count", "20")];
    vec![
        json(messages, json!({ "usage": anthropic, "zontent": decoy })),
        json(messages, json!({ "usage": { "input_tokens": 4, "output_tokens": 5, "iterations": parts } })),
        events(messages, &[start.clone(), so_far(8), so_far(20), json!({ "delta": decoy })]),
        json("api.openai.com/v1/responses", json!({ "usage": responses })),
        events(
            "api.openai.com/v1/responses",
            &[json!({ "response": { "usage": null } }), json!({ "response": { "usage": responses } })],
        ),
        events("api.openai.com/v1/chat/completions", &[json!({ "usage": null }), chat.clone()]),
        ("api.openai.com/v1/chat/completions".into(), vec![("content-encoding", "gzip")], zipped.finish().unwrap()),
        json("openrouter.ai/api/v1/chat/completions", chat),
        json("openrouter.ai/api/v1/responses", json!({ "usage": responses })),
        events("openrouter.ai/api/v1/messages", &[start.clone(), so_far(20)]),
        events(&format!("{google}:streamGenerateContent"), &[gemini(1), gemini(15)]),
        json(&format!("{google}:streamGenerateContent"), json!([gemini(1), gemini(15)])),
        json(&format!("{BEDROCK}/converse"), converse.clone()),
        frames("converse-stream", &[aws_event("messageStart", &json!({})), aws_event("metadata", &converse)]),
        frames("invoke-with-response-stream", &[chunk(start), chunk(so_far(20))]),
        (format!("{BEDROCK}/invoke"), counts, json!({ "usage": { "cache_read_input_tokens": 30 } }).to_string().into()),
    ]
}

#[test]
fn every_form_of_reply_is_counted_whole_or_byte_by_byte() {
    isolated(|world| {
        session(world, PROVIDERS, async |workload| {
            for (url, headers, body) in replies() {
                let (host, path) = url.split_at(url.find('/').unwrap());
                let mut client = workload.client(host, H2).await;
                for size in [body.len(), 1] {
                    let (headers, pieces) =
                        (headers.clone(), body.chunks(size).map(<[u8]>::to_vec).collect::<Vec<_>>());
                    let is_zipped = headers[0].1 == "gzip";
                    world.origin.route(path, move |_| {
                        let ((mut feed, reply), pieces) = (stream(&headers), pieces.clone());
                        tokio::spawn(async move {
                            for piece in pieces {
                                feed.send_data(piece.into()).await.unwrap();
                            }
                        });
                        async { reply }
                    });
                    let answer = client.send(&format!("POST {path}"), &[], r#"{"model":"m"}"#).await;
                    assert!(is_zipped || answer.body == body, "{url}: {answer:?}");
                    assert_eq!(last_response(world)["usage"], usage(10, 20, 30, 0), "{url} in pieces of {size}");
                }
            }
        });
    });
}

#[test]
fn output_before_one_of_bedrocks_exceptions_is_charged() {
    isolated(|world| {
        let chunk = |event: &Value| aws_event("chunk", &json!({ "bytes": BASE64_STANDARD.encode(event.to_string()) }));
        let events = anthropic_events(json!({ "type": "text", "text": "word".repeat(100) }));
        let output: Vec<u8> = events[..3].iter().flat_map(chunk).collect();
        session(world, &format!("[prices]\nm = {{ input = 0, output = 1e6 }}\n{PROVIDERS}"), async |workload| {
            let (host, path) = BEDROCK.split_at(BEDROCK.find('/').unwrap());
            let path = format!("{path}/invoke-with-response-stream");
            for kind in ["exception", "error"] {
                let frames = [output.clone(), aws_frame(&[(":message-type", kind)], &json!({}))].concat();
                world.origin.route(&path, move |_| std::future::ready(reply(200, &AWS_EVENTS, frames.clone())));
                workload.client(host, H2).await.send(&format!("POST {path}"), &[], "{}").await;
                assert_eq!(last_response(world)["cost"], 101.0, "{kind}");
            }
        });
    });
}

#[test]
fn a_stream_is_not_delayed_and_counts_what_it_reported_if_it_is_cut_off() {
    isolated(|world| {
        let (feeds, mut fed) = tokio::sync::mpsc::unbounded_channel();
        world.origin.route("/v1/messages", move |_| {
            let (feed, reply) = stream(&SSE);
            feeds.send(feed).unwrap();
            async { reply }
        });
        session(world, ANTHROPIC, async |workload| {
            let events = anthropic_events(json!({ "type": "text", "text": "hello" }));
            for outcome in ["client_closed", "upstream_failed"] {
                let mut client = workload.client(HOST, H2).await;
                let mut body = client.start("POST /v1/messages", &[], whole("{}")).await.into_body();
                let mut feed = fed.recv().await.unwrap();
                for event in events[..3].chunks(1).map(sse) {
                    feed.send_data(event.clone().into()).await.unwrap();
                    assert_eq!(next_bytes(&mut body, event.len()).await, event.as_bytes());
                }
                if outcome == "client_closed" {
                    drop(body);
                } else {
                    feed.abort(std::io::Error::other("cut"));
                    assert!(body.collect().await.is_err());
                }
                let record = last_response(world);
                assert_eq!((&record["outcome"], &record["usage"]), (&json!(outcome), &usage(11, 1, 0, 0)));
                assert_eq!(record["model"], "stand-in");
            }
        });
    });
}
