//! Codex: its web search under each way to log in, and its work on a terminal.

use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::{SinkExt, StreamExt};
use parking_lot::Mutex;

use super::{laptop::Laptop, terminal::*, *};

pub const CODEX: &str = "agents/codex_cli_bin/bin/codex";
const ACCOUNT: &str = "0a1b2c3d-made-4up0-8000-00000000acc7";
const LOGIN_PATH: &str = "/backend-api/codex/responses";

/// The bodies and messages that reached the model.
pub type Heard = Arc<Mutex<Vec<Value>>>;

/// How the stand-in model notes and answers a request.
type Answer = fn(&Heard, Value) -> Vec<Value>;

/// Has Codex search from its `exec` tool, and stops once it has the result.
fn searching(heard: &Heard, request: Value) -> Vec<Value> {
    let can_search = |request: &Value| request.to_string().contains("web__run");
    let mut heard = heard.lock();
    heard.push(request.clone());
    if request["generate"] == false {
        return openai_events(&[]);
    }
    if search_result(&request).is_some() || !heard.iter().any(can_search) {
        return openai_events(&[openai_message(DONE)]);
    }
    let script = "text(await tools.web__run({ search_query: [{ q: 'weirs' }] }))";
    openai_events(&[json!({ "type": "custom_tool_call", "call_id": "call_1", "name": "exec", "input": script })])
}

fn search_result(request: &Value) -> Option<&Value> {
    request["input"].as_array()?.iter().find(|item| item["type"] == "custom_tool_call_output")
}

fn model(world: &World, path: &str, takes_sockets: bool) -> Heard {
    model_that(searching, world, path, takes_sockets)
}

fn model_that(answer: Answer, world: &World, path: &str, takes_sockets: bool) -> Heard {
    let (origin, all) = (world.origin.clone(), Heard::default());
    let heard = all.clone();
    world.origin.route("*", |_| async { json_reply(404, &json!({})) });
    world.origin.route_raw(path, move |mut request| {
        let (origin, heard) = (origin.clone(), heard.clone());
        async move {
            let for_socket = heard.clone();
            let talk = move |mut socket: Socket| async move {
                while let Some(Ok(message)) = socket.next().await {
                    let Ok(request) = serde_json::from_slice(&message.into_data()) else { continue };
                    for event in answer(&for_socket, request) {
                        socket.send(event.to_string().into()).await.unwrap();
                    }
                }
            };
            let upgraded = (takes_sockets && request.method() == "GET").then(|| accept_websocket(&mut request, talk));
            let seen = origin.take(request).await;
            if seen.method == "GET" {
                return upgraded.unwrap_or_else(|| reply(426, &[], ""));
            }
            let body = match seen.header("content-encoding") {
                "zstd" => serde_json::from_slice(&zstd::decode_all(&*seen.body).unwrap()).unwrap(),
                _ => seen.json(),
            };
            reply(200, &SSE, sse(&answer(&heard, body)))
        }
    });
    all
}

fn with_key(world: &World) -> Command {
    let mut codex = client(world, "[providers.openai]", CODEX);
    codex.env("OPENAI_API_KEY", OTHER_KEY);
    codex
}

/// Returns the real access token too.
fn with_login(world: &World) -> (Command, String) {
    let token = log_in(world);
    (client(world, "[providers.chatgpt]", CODEX), token)
}

/// Puts a ChatGPT login in the home directory, and returns its access token.
fn log_in(world: &World) -> String {
    let claims = json!({ "exp": 4_000_000_000_u64, "https://api.openai.com/auth": { "chatgpt_account_id": ACCOUNT } });
    let token = format!("e30.{}.madeUpSignature", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
    let tokens =
        json!({ "id_token": token, "access_token": token, "refresh_token": "madeUp-refresh", "account_id": ACCOUNT });
    world.write("home/.codex/auth.json", json!({ "tokens": tokens }).to_string());
    world.origin.route("/backend-api/wham/accounts/check", |_| async {
        let account = json!({ "id": ACCOUNT, "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT" });
        json_reply(200, &json!({ "accounts": [account], "account_ordering": [ACCOUNT], "default_account_id": ACCOUNT }))
    });
    token
}

/// Returns the HTTP requests for the model.
fn converse(world: &World, codex: &mut Command, arguments: &[&str], key: &str) -> Vec<Seen> {
    let out = codex.args(["exec", "--skip-git-repo-check"]).args(arguments).arg("hi").finish().ok();
    assert!(out.contains(DONE), "{out}");
    let seen = world.origin.seen();
    assert!(!seen.iter().any(|seen| seen.target.contains("/alpha/") || seen.target.contains("/mcp")));
    let calls: Vec<Seen> = seen.into_iter().filter(|seen| seen.target.ends_with("/responses")).collect();
    assert!(!calls.is_empty() && calls.iter().all(|call| call.header("authorization") == format!("Bearer {key}")));
    calls
}

fn assert_search_failed_cleanly(world: &World, heard: &Heard) {
    let heard = heard.lock();
    let result = heard.iter().find_map(search_result).expect("the model is told").to_string();
    assert!(result.contains("keyweir") && result.contains("alpha/search"), "{result}");
    assert_eq!(metered(world).len(), heard.len());
}

#[test]
#[ignore = "make test-agents"]
fn with_an_api_key_over_a_websocket() {
    isolated(|world| {
        let heard = model(world, "/v1/responses", true);
        assert!(converse(world, &mut with_key(world), &[], OTHER_KEY).iter().all(|call| call.method == "GET"));
        assert_search_failed_cleanly(world, &heard);
    });
}

#[test]
#[ignore = "make test-agents"]
fn with_a_login_over_a_websocket() {
    isolated(|world| {
        let (heard, (mut codex, token)) = (model(world, LOGIN_PATH, true), with_login(world));
        for call in converse(world, &mut codex, &[], &token) {
            assert_eq!((call.method.as_str(), call.header("chatgpt-account-id")), ("GET", ACCOUNT));
        }
        assert_search_failed_cleanly(world, &heard);
    });
}

#[test]
#[ignore = "make test-agents"]
fn with_a_login_over_zstd_posts() {
    isolated(|world| {
        let (heard, (mut codex, token)) = (model(world, LOGIN_PATH, false), with_login(world));
        let calls = converse(world, &mut codex, &[], &token);
        assert_eq!(calls.iter().filter(|call| call.header("content-encoding") == "zstd").count(), 2);
        assert_search_failed_cleanly(world, &heard);
    });
}

/// This model declares hosted search in every request.
fn loses_its_hosted_search(world: &World, takes_sockets: bool) {
    let (heard, (mut codex, token)) = (model(world, LOGIN_PATH, takes_sockets), with_login(world));
    let calls = converse(world, &mut codex, &["-m", "gpt-5.5"], &token);
    assert_eq!(calls.iter().all(|call| call.method == "GET"), takes_sockets);
    for request in heard.lock().iter() {
        let has = |kind: &str| request["tools"].as_array().unwrap().iter().any(|tool| tool["type"] == kind);
        assert!(has("function") && !has("web_search"), "{}", request["tools"]);
    }
    assert_eq!(world.audit(json!({ "stripped": ["web_search"] })).len(), heard.lock().len());
}

#[test]
#[ignore = "make test-agents"]
fn hosted_search_is_stripped_from_messages() {
    isolated(|world| loses_its_hosted_search(world, true));
}

#[test]
#[ignore = "make test-agents"]
fn hosted_search_is_stripped_from_zstd_posts() {
    isolated(|world| loses_its_hosted_search(world, false));
}

/// Follows [`next_step`].
fn using_the_shell(heard: &Heard, request: Value) -> Vec<Value> {
    heard.lock().push(request.clone());
    // A request with a schema asks for the conversation's title.
    let is_aside = !request["text"]["format"].is_null();
    match next_step(&request) {
        _ if request["generate"] == false => openai_events(&[]),
        _ if is_aside => openai_events(&[openai_message(DONE)]),
        Step::Say(text) => openai_events(&[openai_message(&text)]),
        Step::Run { call_id, command } => {
            let script = format!("text(await tools.exec_command({}))", json!({ "cmd": command }));
            openai_events(&[json!({ "type": "custom_tool_call", "call_id": call_id, "name": "exec", "input": script })])
        }
    }
}

/// Makes the home of someone who has used Codex with ChatGPT, and the model for it.
pub fn has_used_codex(laptop: &Laptop<'_>) -> Heard {
    log_in(laptop.world);
    write_settings(laptop.world, &laptop.project);
    model_that(using_the_shell, laptop.world, LOGIN_PATH, true)
}

/// The settings of someone who lets Codex run commands in its own sandbox.
fn write_settings(world: &World, project: &str) {
    let settings = format!(
        "approval_policy = 'never'\nsandbox_mode = 'workspace-write'\n[projects.'{project}']\ntrust_level = 'trusted'\n"
    );
    // Codex makes and removes /tmp/.git for its sandbox, which would trip another test's Codex at that moment.
    world.write("home/.codex/config.toml", settings + "[sandbox_workspace_write]\nexclude_slash_tmp = true\n");
    world.write("home/.codex/history.jsonl", "");
}

/// `key` must leave as the bearer.
fn works_on_a_terminal(world: &World, launches: [Launch; 2], provider: &str, path: &str, key: &str) {
    write_settings(world, &prepare(world, &format!("[providers.{provider}]")));
    let login = || std::fs::read(world.path("home/.codex/auth.json")).ok();
    let login_before = login();
    let heard = model_that(using_the_shell, world, path, true);

    edits_and_resumes(world, launches, CODEX, &["resume", "--last"], |_| {}, || std::mem::take(&mut *heard.lock()));
    for call in world.origin.seen().iter().filter(|seen| seen.target == path) {
        assert_eq!(call.header("authorization"), format!("Bearer {key}"));
    }
    assert_eq!(login(), login_before, "the user's own login is as it was");
}

#[test]
#[ignore = "make test-agents"]
fn on_a_terminal_with_an_api_key() {
    isolated(|world| works_on_a_terminal(world, [Launch::Run; 2], "openai", "/v1/responses", OTHER_KEY));
}

#[test]
#[ignore = "make test-agents"]
fn on_a_terminal_with_an_api_key_beside_a_login() {
    isolated(|world| {
        log_in(world);
        works_on_a_terminal(world, [Launch::Run; 2], "openai", "/v1/responses", OTHER_KEY);
    });
}

#[test]
#[ignore = "make test-agents"]
fn on_a_terminal_with_a_login() {
    isolated(|world| works_on_a_terminal(world, [Launch::Run; 2], "chatgpt", LOGIN_PATH, &log_in(world)));
}

#[test]
#[ignore = "make test-agents"]
fn as_an_agent_it_resumes_with_no_refusal() {
    isolated(|world| works_on_a_terminal(world, [Launch::Agent; 2], "openai", "/v1/responses", OTHER_KEY));
}

#[test]
#[ignore = "make test-agents"]
fn as_an_agent_it_resumes_what_began_outside() {
    isolated(|world| works_on_a_terminal(world, [Launch::Run, Launch::Agent], "chatgpt", LOGIN_PATH, &log_in(world)));
}

#[test]
#[ignore = "make test-agents"]
fn as_an_agent_it_leaves_what_resumes_outside() {
    isolated(|world| works_on_a_terminal(world, [Launch::Agent, Launch::Run], "chatgpt", LOGIN_PATH, &log_in(world)));
}

#[test]
#[ignore = "make test-agents"]
fn as_an_agent_its_own_sandbox_still_holds() {
    isolated(|world| {
        let laptop = Laptop::with_real(world, CODEX);
        has_used_codex(&laptop);
        // keyweir would allow both writes, so only Codex's sandbox can refuse the second.
        laptop.write("project/day.sh", "touch inside; touch .git/outside 2>error");
        let terminal = Terminal::start(world, "day", &laptop.agent("codex", &["-s", "workspace-write", DAY_PROMPT]));
        terminal.wait_for(DONE);
        terminal.quit();
        assert!(world.path("home/project/inside").exists());
        assert!(laptop.read("project/error").contains("Read-only"), "{}", laptop.read("project/error"));
    });
}
