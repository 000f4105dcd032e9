//! A new configuration in a running gateway.

use std::io::{BufRead, BufReader, Write};

use keyweir_tests::*;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    streams::{Canary, Download, RELAY},
    ways::*,
};

#[test]
fn a_reload_reaches_an_open_connection() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{ALL_WAYS}"));
        let gateway = world.serve();
        let ca = create(world, "task", &["--socket", "task.sock"])["ca_file"].clone();
        let _bridge = world.command("socat").args(["TCP-LISTEN:3129,fork", "UNIX-CONNECT:task.sock"]).background();
        let tunnel = "socat -u - PROXY:127.0.0.1:site.test:443,proxyport=3129 </dev/null";
        until("the bridge", || (world.command("sh").args(["-c", tunnel]).finish().code == 0).then_some(()));
        let mut client = world.command("openssl");
        client.args(["s_client", "-quiet", "-proxy", "127.0.0.1:3129", "-connect", "site.test:443", "-CAfile"]);
        let mut client = client.arg(ca.as_str().unwrap()).background();
        let mut lines = BufReader::new(client.child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut status = || {
            client.child.stdin.as_mut().unwrap().write_all(b"HEAD /a HTTP/1.1\r\nhost: site.test\r\n\r\n").unwrap();
            lines.find(|line| line.starts_with("HTTP/")).unwrap()
        };
        assert_eq!(status(), "HTTP/1.1 200 OK");

        world.configure(&format!("{OPEN_SITE}deny = ['* /a']\n{ALL_WAYS}"));
        gateway.signal(Signal::SIGHUP);
        until("the reload", || gateway.log().contains("reloaded").then_some(()));
        assert_eq!(status(), "HTTP/1.1 403 Forbidden");
    });
}

#[test]
fn a_request_that_stalls_over_a_reload_is_judged_again() {
    isolated(|world| {
        world.configure(&format!("{ANTHROPIC}{ALL_WAYS}"));
        let _gateway = world.serve();
        let mut workload = Way::Airlock.enter(world);
        let pipe = world.path("body");
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let (trace, verdict) = (world.path("trace"), world.path("verdict"));
        let send = format!(
            "curl -sv --expect100-timeout 60 -X POST -T - -o /dev/null -w '%{{http_code}}' --http1.1 https://api.anthropic.com/v1/messages <{} 2>{} >{} &",
            pipe.display(),
            trace.display(),
            verdict.display()
        );
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        for (rules, expected) in
            [(format!("{ANTHROPIC}{OPEN_SITE}"), "200"), (format!("{ANTHROPIC}keep_tools = ['x']\n"), "403")]
        {
            workload.sh(&format!("rm -f {} {}; {send}", trace.display(), verdict.display()));
            let mut body = std::fs::File::create(&pipe).unwrap();
            until("the gateway to ask for the body", || read(&trace).contains("100 Continue").then_some(()));
            world.configure(&format!("{rules}{ALL_WAYS}"));
            host(world, "keyweir reload");
            body.write_all(br#"{"model":"m"}"#).unwrap();
            drop(body);
            assert_eq!(until("the reply", || Some(read(&verdict)).filter(|code| !code.is_empty())), expected);
        }
        assert_eq!(world.origin.seen().len(), 1);
    });
}

#[test]
fn a_reload_cuts_a_relay_only_if_its_rule_is_gone() {
    isolated(|world| {
        world.configure(&format!("{RELAY}{ALL_WAYS}"));
        let (_gateway, _database) = (world.serve(), Canary::start(7000));
        let mut workload = Way::Airlock.enter(world);
        let relay = Download::of_relay(world, &mut workload);
        world.configure(&format!("{RELAY}{OPEN_SITE}{ALL_WAYS}"));
        host(world, "keyweir reload");
        assert_eq!(workload.verdict("https://site.test/"), "200");
        assert_eq!(relay.so_far(), "hello\n");
        world.configure(&format!("{OPEN_SITE}{ALL_WAYS}"));
        host(world, "keyweir reload");
        relay.end();
    });
}

#[test]
fn a_bad_reload_changes_nothing() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{ALL_WAYS}"));
        let gateway = world.serve();
        let mut workload = Way::Login.enter(world);
        let faults = [
            ("[limits]\nbodyy = '1MiB'", "bodyy"),
            ("[limits", "keyweir.toml"),
            ("[audit]\nfsync = 'always'", "needs a restart"),
            ("[export]\nstdout = true", "needs a restart, or `keyweir serve --takeover`"),
            ("[sessions.login]", "already"),
            ("[sessions.second]\nsocket = 'origin-ca.pem'", "not a socket"),
            ("[sessions.second]\nsocket = 'state/admin.sock'", "another program listens"),
            ("[sessions.second]\nprofile = 'missing'", "missing"),
        ];
        for (fault, message) in faults {
            world.configure(&format!("{ANTHROPIC}{ALL_WAYS}[sessions.first]\nsocket = 'first.sock'\n{fault}"));
            let done = world.keyweir(&["reload"]).finish();
            assert!(done.code == 1 && done.err.contains(message), "{fault}: {done:?}");
            assert_eq!(workload.verdict("https://site.test/"), "200");
            assert!(!world.path("first.sock").exists() && !host(world, "keyweir session list").contains("first"));
        }
        gateway.signal(Signal::SIGHUP);
        let rejected = || world.audit(json!({ "event": "config", "outcome": "rejected" })).len();
        until("a record of each", || (rejected() == faults.len() + 1).then_some(()));
        host(world, "keyweir ready");
    });
}

#[test]
fn standing_sessions_follow_the_file() {
    isolated(|world| {
        let standing = |name: &str, socket: &str| format!("[sessions.{name}]\nsocket = '{socket}.sock'\n");
        let ca = |name: &str| world.keyweir(&["session", "ca", name]).finish().out;
        world.configure(&[ANTHROPIC, &standing("kept", "a"), &standing("moved", "b"), &standing("gone", "c")].concat());
        let _gateway = world.serve();
        let (kept, moved) = (ca("kept"), ca("moved"));
        world.configure(&[ANTHROPIC, &standing("kept", "a"), &standing("moved", "c"), &standing("new", "b")].concat());
        host(world, "keyweir reload");
        assert!(ca("kept") == kept && ca("moved") != moved && ca("gone").is_empty() && !ca("new").is_empty());
        for (name, socket) in [("kept", "a"), ("moved", "c"), ("new", "b")] {
            let request = r"printf 'GET http://unlisted.test/ HTTP/1.0\r\n\r\n'";
            host(world, &format!("{request} | socat -t 60 - UNIX-CONNECT:../{socket}.sock,shut-none"));
            world.record(json!({ "event": "request", "session": name }));
        }
    });
}

#[test]
fn a_session_gets_a_placeholder_for_a_new_provider_and_nothing_once_its_profile_is_gone() {
    isolated(|world| {
        let with = |profile: &str| world.configure(&format!("{ANTHROPIC}{OPEN_SITE}{ALL_WAYS}{profile}"));
        with("[profiles.agent]\nproviders = ['site']");
        let gateway = world.serve();
        let mut workload = Way::Login.enter_with(world, &["--profile", "agent"]);
        with("[profiles.agent]\nproviders = ['site', 'anthropic']");
        let exports = host(world, "keyweir reload; keyweir session env login --placeholders");
        drop(gateway);
        let _gateway = world.serve();
        assert_eq!(workload.sh(&format!("{exports}{MESSAGE}")).ok(), OK);
        with("[profiles.other]\nproviders = ['site']");
        host(world, "keyweir reload");
        assert_eq!(workload.verdict("https://site.test/"), "host_not_allowed");
    });
}
