//! The providers' Python SDKs. Each streams a reply to a request that had a search tool, and then shows a refusal.

use futures_util::{SinkExt, StreamExt};

use super::*;

/// Where the built-in providers find their secrets.
#[rustfmt::skip]
const KEYS: [&str; 10] = [
    "AWS_SECRET_ACCESS_KEY", "AZURE_OPENAI_API_KEY", "DEEPSEEK_API_KEY", "GEMINI_API_KEY", "GITLAB_TOKEN",
    "GOOGLE_API_KEY", "GROQ_API_KEY", "MISTRAL_API_KEY", "OPENAI_API_KEY", "XAI_API_KEY",
];

/// Runs a function of `sdks.py`, and returns what it printed.
fn run_sdk(world: &World, configuration: &str, function: &str) -> String {
    let mut python = client(world, configuration, "sdks/bin/python");
    python.args(["-c", include_str!("sdks.py"), function]).envs(KEYS.map(|name| (name, OTHER_KEY)));
    python.env("AWS_ACCESS_KEY_ID", "AKIAMADEUPFORTESTS00").env("AWS_REGION", "us-east-1").finish().ok()
}

/// Runs the function that has a provider's name, and returns the requests that reached the provider.
fn drive(world: &World, provider: &str, stripped: &str, replies: usize) -> Vec<Seen> {
    drive_under(world, &format!("[providers.{provider}]"), provider, stripped, replies)
}

fn drive_under(world: &World, configuration: &str, function: &str, stripped: &str, replies: usize) -> Vec<Seen> {
    let out = run_sdk(world, configuration, function);
    let lines: Vec<&str> = out.lines().collect();
    assert_eq!(lines[..replies], vec![DONE; replies], "{out}");
    assert!(lines.len() > replies, "{out}");
    assert!(
        lines[replies..].iter().all(|line| line.starts_with("keyweir: ") && line.contains("remote_content")),
        "{out}"
    );
    assert_eq!(world.audit(json!({ "stripped": [stripped] })).len(), replies);
    assert_eq!(metered(world).len(), replies);
    // No SDK tried again.
    assert_eq!(world.audit(json!({ "event": "request", "decision": "deny" })).len(), lines.len() - replies);
    let seen = world.origin.seen();
    for body in seen.iter().filter(|seen| seen.method == "POST").map(|seen| seen.json().to_string()) {
        assert!(body.contains("own_tool") && !body.contains(stripped), "{body}");
    }
    seen
}

#[test]
#[ignore = "make test-agents"]
fn anthropic() {
    isolated(|world| {
        let events = || anthropic_events(json!({ "type": "text", "text": DONE }));
        world.origin.route("/v1/messages", move |_| async move { reply(200, &SSE, sse(&events())) });
        let seen = drive(world, "anthropic", "web_search_20250305", 1);
        assert!(["x-api-key", "authorization"].iter().any(|name| seen[0].header(name).ends_with(ANTHROPIC_KEY)));
    });
}

#[test]
#[ignore = "make test-agents"]
fn openai() {
    isolated(|world| {
        let (origin, events) = (world.origin.clone(), || openai_events(&[openai_message(DONE)]));
        world.origin.route_raw("/v1/responses", move |mut request| {
            let talk = move |mut socket: Socket| async move {
                let message = socket.next().await.unwrap().unwrap().into_text().unwrap();
                assert!(message.contains("own_tool") && !message.contains("web_search"));
                for event in events() {
                    socket.send(event.to_string().into()).await.unwrap();
                }
                while let Some(Ok(_)) = socket.next().await {}
            };
            let (origin, upgraded) =
                (origin.clone(), (request.method() == "GET").then(|| accept_websocket(&mut request, talk)));
            async move {
                origin.take(request).await;
                upgraded.unwrap_or_else(|| reply(200, &SSE, sse(&events())))
            }
        });
        for seen in drive(world, "openai", "web_search", 2) {
            assert_eq!(seen.header("authorization"), format!("Bearer {OTHER_KEY}"));
        }
    });
}

#[test]
#[ignore = "make test-agents"]
fn google_genai() {
    isolated(|world| {
        serve_gemini(world);
        assert_eq!(drive(world, "gemini", "googleSearch", 1)[0].header("x-goog-api-key"), OTHER_KEY);
    });
}

#[test]
#[ignore = "make test-agents"]
fn boto3() {
    isolated(|world| {
        world.origin.route("/model/a.b%3A0/converse-stream", |_| async {
            let text = aws_event("contentBlockDelta", &json!({ "contentBlockIndex": 0, "delta": { "text": DONE } }));
            let end = aws_event("metadata", &json!({ "usage": { "inputTokens": 11, "outputTokens": 7 } }));
            reply(200, &AWS_EVENTS, [text, end].concat())
        });
        let seen = drive(world, "bedrock", "nova_grounding", 1);
        assert!(seen[0].header("authorization").starts_with("AWS4-HMAC-SHA256 Credential=AKIAMADEUPFORTESTS00/"));
    });
}

#[test]
#[ignore = "make test-agents"]
fn azure_openai() {
    isolated(|world| {
        serve_chat(world, "/openai/deployments/m/chat/completions", json!({ "usage": chat_usage() }));
        let azure = "[providers.azure]\nhosts = ['resource.test']\nmodels = ['m']";
        assert_eq!(drive_under(world, azure, "azure", "data_sources", 1)[0].header("api-key"), OTHER_KEY);
    });
}

#[test]
#[ignore = "make test-agents"]
fn vertex_with_an_api_key() {
    isolated(|world| {
        serve_gemini(world);
        let seen = drive(world, "vertex", "googleSearch", 1);
        assert_eq!((&*seen[0].host, seen[0].header("x-goog-api-key")), ("aiplatform.googleapis.com", OTHER_KEY));
    });
}

#[test]
#[ignore = "make test-agents"]
fn claude_on_vertex_with_an_access_token() {
    isolated(|world| {
        serve_messages(world, "/v1/projects/p/locations/us-east5/publishers/anthropic/models/m:streamRawPredict");
        let vertex =
            "[providers.vertex]\nsecret = 'env:OTHER_KEY'\ninject = ['bearer']\nenv = ['CLOUDSDK_AUTH_ACCESS_TOKEN']";
        assert_is_bearer(&drive_under(world, vertex, "vertex_claude", "web_search_20250305", 1));
    });
}

#[test]
#[ignore = "make test-agents"]
fn groq() {
    isolated(|world| {
        serve_chat(world, "/openai/v1/chat/completions", json!({ "x_groq": { "usage": chat_usage() } }));
        assert_is_bearer(&drive(world, "groq", "browser_search", 1));
    });
}

#[test]
#[ignore = "make test-agents"]
fn mistral() {
    isolated(|world| {
        serve_chat(world, "/v1/chat/completions", json!({ "usage": chat_usage() }));
        let seen =
            drive_under(world, "[providers.mistral]\n[budget]\ntokens = 9000000", "mistral", "document_library", 1);
        assert_is_bearer(&seen);
        assert_eq!(seen[0].json().get("stream_options"), None);
    });
}

#[test]
#[ignore = "make test-agents"]
fn deepseek_with_openais_sdk() {
    isolated(|world| {
        serve_chat(world, "/chat/completions", json!({ "usage": chat_usage() }));
        assert_is_bearer(&drive(world, "deepseek", "web_search", 1));
    });
}

#[test]
#[ignore = "make test-agents"]
fn deepseek_with_anthropics_sdk() {
    isolated(|world| {
        serve_messages(world, "/anthropic/v1/messages");
        let seen = drive_under(world, "[providers.deepseek]", "deepseek_messages", "web_search_20250305", 1);
        assert!(["x-api-key", "authorization"].iter().any(|name| seen[0].header(name).ends_with(OTHER_KEY)));
    });
}

#[test]
#[ignore = "make test-agents"]
fn xai_over_rest_and_not_over_grpc() {
    isolated(|world| {
        // Four of the seven tokens are reasoning, which only the total has.
        let usage = json!({ "prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 18 });
        serve_chat(world, "/v1/chat/completions", json!({ "usage": usage }));
        assert_is_bearer(&drive(world, "xai", "x_search", 1));
        assert_eq!(run_sdk(world, "[providers.xai]", "xai_grpc"), "PERMISSION_DENIED\n");
        assert_eq!(world.origin.seen().len(), 1);
    });
}

#[test]
#[ignore = "make test-agents"]
fn python_gitlab_and_git() {
    isolated(|world| {
        git_server::serve(world, true);
        let issues = json!([{ "id": 1, "iid": 1, "title": DONE }]);
        world.origin.route("/api/v4/projects/team%2Fapp/issues", move |_| std::future::ready(json_reply(200, &issues)));
        let gitlab = "[providers.gitlab]\nwrite = ['team/app']\npush = ['refs/heads/agent/*']";
        assert_eq!(run_sdk(world, gitlab, "gitlab"), format!("{DONE}\n403 True\n403 True\n"));
        assert_eq!(world.origin.seen()[0].header("private-token"), OTHER_KEY);
        let git = "git clone -q git@gitlab.com:team/app.git && cd app && git commit -qm work --allow-empty &&
                   ! git push -q origin main && git push -q origin HEAD:agent/a";
        world.run().args(["sh", "-c", git]).env("GITLAB_TOKEN", OTHER_KEY).finish().ok();
        assert_eq!(git_server::refs(world), ["refs/heads/agent/a work", "refs/heads/main second"]);
    });
}

fn serve_gemini(world: &World) {
    world.origin.route("*", |_| async {
        let chunk = json!({
            "candidates": [{ "content": { "role": "model", "parts": [{ "text": DONE }] } }],
            "usageMetadata": { "promptTokenCount": 11, "candidatesTokenCount": 7 },
        });
        reply(200, &SSE, sse(&[chunk]))
    });
}

fn serve_messages(world: &World, path: &str) {
    let events = || anthropic_events(json!({ "type": "text", "text": DONE }));
    world.origin.route(path, move |_| async move { reply(200, &SSE, sse(&events())) });
}

/// A stream of Chat Completions in one chunk, which has the members of `usage` too.
fn serve_chat(world: &World, path: &str, mut usage: Value) {
    let choice = json!({ "index": 0, "delta": { "content": DONE }, "finish_reason": "stop" });
    (usage["id"], usage["model"], usage["choices"]) = (json!("1"), json!("m"), json!([choice]));
    let body = sse(&[usage]) + "data: [DONE]\n\n";
    world.origin.route(path, move |_| std::future::ready(reply(200, &SSE, body.clone())));
}

fn chat_usage() -> Value {
    json!({ "prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18 })
}

#[track_caller]
fn assert_is_bearer(seen: &[Seen]) {
    assert_eq!(seen[0].header("authorization"), format!("Bearer {OTHER_KEY}"));
}
