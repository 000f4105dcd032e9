//! What is already open follows a change of the rules.

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::{client_async, tungstenite::Message};

use super::*;

const OPENAI: &str = "[providers.openai]\nsecret = 'env:OTHER_KEY'\n";
const CREATE: &str = r#"{"type":"response.create","model":"m"}"#;
const COMPLETED: &str = r#"{"type":"response.completed"}"#;

fn answer_each_message(world: &World, path: &str) {
    world.origin.route_raw(path, |mut request| {
        std::future::ready(accept_websocket(&mut request, |mut socket| async move {
            while let Some(Ok(Message::Text(_))) = socket.next().await {
                socket.send(Message::text(COMPLETED)).await.unwrap();
            }
        }))
    });
}

fn reload(world: &World, configuration: &str) {
    world.configure(&format!("{configuration}\n{PROXY}"));
    world.keyweir(&["reload"]).finish().ok();
}

#[test]
fn a_message_on_an_open_socket_waits_for_an_approval_that_a_reload_added() {
    isolated(|world| {
        answer_each_message(world, "/v1/responses");
        let _gateway = serve(world, OPENAI);
        let session = Served::create(world, "task", &[]);
        finish(world, async {
            let stream = session.tls("api.openai.com", H1).await;
            let (mut socket, _) = client_async("wss://api.openai.com/v1/responses", stream).await.unwrap();
            reload(world, &format!("{OPENAI}ask = ['* /v1/responses']"));
            for (command, expected) in [("deny", "not_approved"), ("approve", COMPLETED)] {
                socket.send(Message::text(CREATE)).await.unwrap();
                let waiting = || serde_json::from_str::<Value>(&admin(world, "/v1/approvals").1).unwrap();
                let id = until("the message to wait", || waiting()[0]["id"].as_str().map(str::to_owned));
                assert_eq!(waiting()[0]["body"]["text"], CREATE);
                world.keyweir(&[command, &id]).finish().ok();
                let answer = socket.next().await.unwrap().unwrap();
                assert!(answer.to_text().unwrap().contains(expected), "{answer}");
            }
        });
    });
}

#[test]
fn a_socket_that_is_not_read_closes_when_it_could_no_longer_be_opened_as_it_was() {
    isolated(|world| {
        answer_each_message(world, "/socket");
        let site = "[providers.site]\nhosts = ['site.test']\nallow = ['GET /**']\n";
        let _gateway = serve(world, site);
        let session = Served::create(world, "task", &[]);
        finish(world, async {
            for change in ["ask = ['GET /socket']", "deny = ['GET /socket']", "base_url = 'https://other.test'"] {
                reload(world, site);
                let (mut socket, _) =
                    client_async("wss://site.test/socket", session.tls("site.test", H1).await).await.unwrap();
                // A change that does not bear on it leaves it open.
                reload(world, &format!("{site}deny = ['GET /other']"));
                socket.send(Message::text("a")).await.unwrap();
                assert_eq!(socket.next().await.unwrap().unwrap(), Message::text(COMPLETED));
                reload(world, &format!("{site}{change}"));
                assert!(!matches!(socket.next().await, Some(Ok(Message::Text(_)))), "{change}");
            }
        });
        let closed = || world.audit(json!({ "event": "response", "outcome": "rules_changed" })).len();
        until("three records", || (closed() == 3).then_some(()));
    });
}

#[test]
fn an_airlock_is_ready_only_while_it_is_served_and_ends_with_a_revoked_session() {
    isolated(|world| {
        let gateway = serve(world, ANTHROPIC);
        let socket = world.path("task.sock").display().to_string();
        Served::create(world, "task", &["--airlock", &socket]);
        let hold = ["--net", "keyweir", "airlock", "--socket", &socket, "--out", "kit"];
        let mut airlock = world.command("unshare").args(hold).background();
        let becomes =
            |ready: bool| until("the airlock", || (world.path("home/kit/ready").exists() == ready).then_some(()));
        becomes(true);
        stop(gateway);
        becomes(false);
        let _gateway = world.serve();
        becomes(true);

        world.keyweir(&["session", "revoke", "task"]).finish().ok();
        assert_eq!(airlock.wait(), 1);
        assert!(airlock.log().contains("revoked") && !world.path("home/kit/ready").exists(), "{}", airlock.log());
    });
}
