//! What a capture holds, and how a terminal shows it.

use super::*;

#[test]
fn a_capture_is_what_the_workload_sent_and_got_and_holds_no_secret() {
    isolated(|world| {
        world.configure(&[ANTHROPIC, CAPTURE].concat());
        world.origin.route("/v1/messages", |seen| {
            let key = seen.header("x-api-key");
            std::future::ready(reply(200, &[("x-echo", key)], format!("the reply has {key}")))
        });
        let sent =
            json!({ "model": "m", "system": "the prompt", "tools": [{ "type": "web_search_20250305", "name": "s" }] });
        world.write("home/body", sent.to_string());
        let got = world.sh(&format!("BODY=@body; {MESSAGE} --url-query beta=true")).ok();
        assert!(!world.origin.seen()[0].json().to_string().contains("web_search"));

        let id = last_id(world);
        let Value::Object(capture) = capture(world, &id) else { panic!("no capture") };
        let (request, response) = (&capture["request"], &capture["response"]);
        let placeholder = got.strip_prefix("the reply has ").unwrap();
        assert_eq!(request["url"], "https://api.anthropic.com/v1/messages?beta=true");
        assert_eq!([header(request, "x-api-key"), header(response, "x-echo")], [placeholder; 2]);
        assert_eq!([&request["body"]["text"], &response["body"]["text"]], [&sent.to_string(), &got]);
        assert_eq!([&request["body"]["truncated"], &response["body"]["truncated"]], [false; 2]);

        let text = show(world, &id);
        assert_all_in(
            &text,
            &["decision: allow", "Sent: POST https://", "the prompt", "Got: 200", "  | the reply has"],
        );
        assert!(!text.contains(ANTHROPIC_KEY));
        for plain in ["the prompt", "the reply", "beta=true", placeholder] {
            assert_eq!(world.command("grep").args(["-rlF", plain, "../state"]).finish().out, "");
        }
        assert_eq!(world.audit(json!({ "outcome": "capture_read", "id": id, "actor": "uid:0" })).len(), 2);
        world.keyweir(&["audit", "verify"]).finish().ok();
    });
}

#[test]
fn a_refused_request_is_captured_but_not_a_real_key_or_the_proxys_login() {
    isolated(|world| {
        let _gateway = serve(world, &[ANTHROPIC, CAPTURE].concat());
        let task = Api::local(world).create(json!({ "name": "task" }));
        assert_eq!(task.ask("m"), "200");
        let body = format!("{}{ANTHROPIC_KEY} the end", "x".repeat(500_000));
        world.write("home/body", &body);
        for url in ["-x $https_proxy http://other.test/", "--http1.1 https://other.test/", "https://other.test/"] {
            // A refused body is read for only a second, which a busy machine can miss.
            let capture = until("a capture of the whole body", || {
                let verdict = task.verdict(&format!("{url} -H x-found:{ANTHROPIC_KEY} --data-binary @body"));
                assert_eq!(verdict, "403 host_not_allowed");
                Some(capture(world, &last_id(world))).filter(|capture| capture["request"]["body"]["size"] == body.len())
            });
            let (request, response) = (&capture["request"], &capture["response"]);
            assert_eq!((&request["body"]["size"], &request["body"]["truncated"]), (&json!(body.len()), &json!(false)));
            assert!(request["body"]["text"].as_str().unwrap().ends_with(" the end"));
            assert_all_in(&format!("{response} {}", capture["notes"]), &["403", "host_not_allowed", "a real secret"]);
            assert!(!capture.to_string().contains(ANTHROPIC_KEY));
            assert_eq!(header(request, "proxy-authorization"), if url.starts_with("-x") { "[login]" } else { "" });
        }
    });
}

#[test]
fn a_stream_can_be_read_while_it_lasts_and_after_it_is_cut() {
    isolated(|world| {
        let (feeds, opened) = std::sync::mpsc::channel();
        world.origin.route("/stream", move |_| {
            let (feed, reply) = stream(&[("content-type", "text/event-stream")]);
            feeds.send(feed).unwrap();
            std::future::ready(reply)
        });
        let _gateway = serve(world, &[OPEN_SITE, CAPTURE].concat());
        let task = Api::local(world).create(json!({ "name": "task" }));
        let _client = task.command("exec curl -sN https://site.test/stream -d question -o got").background();
        let mut feed = opened.recv().unwrap();
        world.runtime.block_on(feed.send_data("data: one\n\n".into())).unwrap();
        until("the first event", || fs::read(world.path("home/got")).ok().filter(|got| !got.is_empty()));

        let id = last_id(world);
        assert_all_in(&show(world, &id), &["  | question", "Got: 200", "TRUNCATED: it is still under way"]);
        world.keyweir(&["session", "revoke", "task"]).finish().ok();
        let text = until("the cut", || Some(show(world, &id)).filter(|text| text.contains("broken off")));
        assert_all_in(&text, &["  | data: one", "after 11 bytes"]);
    });
}

#[test]
fn a_terminal_gets_decoded_text_and_nothing_that_it_would_act_on() {
    isolated(|world| {
        world.configure(&[OPEN_SITE, CAPTURE].concat());
        let tricks = "red \x1b[31m title \x1b]2;x\x07 \u{9b}2J \u{202e}back\rover\nGot: 500";
        for (path, encoding, body) in [
            ("/text", "gzip", gzip(tricks.as_bytes())),
            ("/bomb", "gzip", gzip(&[0; 1 << 20]).repeat(40)),
            ("/binary", "identity", (0..=255).cycle().take(100_000).collect()),
        ] {
            let headers = [("content-encoding", encoding), ("x-trick", "\u{9b}2J")];
            world.origin.route(path, move |_| std::future::ready(reply(200, &headers, body.clone())));
        }
        for (path, expected) in [
            ("text", &["decoded from gzip", r"red \u{1b}[31m", "\n  | Got: 500"][..]),
            ("bomb", &["TRUNCATED: only the first 16777216 bytes"]),
            ("binary", &["100000 bytes, binary", r"\x00\x01", "only the first 1024 bytes are printed"]),
        ] {
            world.sh(&format!("curl -so /dev/null https://site.test/{path}")).ok();
            let text = show(world, &last_id(world));
            assert_all_in(&text, expected);
            assert!(text.len() < 8000 && !text.contains(|c: char| c == '\u{202e}' || (c.is_control() && c != '\n')));
        }
        assert_eq!(capture(world, &last_id(world))["response"]["body"]["base64"].as_str().unwrap().len(), 133_336);
    });
}

#[test]
fn without_the_table_nothing_is_kept_and_show_says_so() {
    isolated(|world| {
        world.configure(OPEN_SITE);
        world.sh("curl -s https://site.test/a -d body").ok();
        let (id, records) = (last_id(world), world.audit(json!({})).len());
        assert_all_in(&show(world, &id), &["path: /a", "status: 200", "capture was off", "[capture]"]);
        assert!(!world.path("state/captures").exists() && world.audit(json!({})).len() == records);
        for (arguments, why) in [(["show", "0123"], "has the id 0123"), (["har", &id], "has a capture")] {
            let done = world.keyweir(&["audit"]).args(arguments).finish();
            assert!(done.code == 1 && done.out.is_empty() && done.err.contains(why), "{done:?}");
        }
    });
}
