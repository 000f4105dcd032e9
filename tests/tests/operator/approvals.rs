use keyweir_tests::*;
use serde_json::{Value, json};

use crate::scene::*;

const PROXY: &str = "[listen]\nproxy = '127.0.0.1:3128'\n";

/// Waits for one request, and answers it with this command.
fn answer(world: &World, command: &[&str]) -> Value {
    let request = waiting(world, 1).remove(0);
    world.keyweir(command).arg(request["id"].as_str().unwrap()).finish().ok();
    request
}

fn outcomes(world: &World) -> Vec<Value> {
    let all = world.audit(json!({ "event": "approval" })).into_iter().map(|record| record["outcome"].clone());
    all.filter(|outcome| outcome != "asked").collect()
}

#[test]
fn a_request_waits_and_goes_once_or_for_the_session_or_not_at_all() {
    isolated(|world| {
        world.configure(BILLING);
        let script = statuses(&[&format!("{PAY}?card=4242"), PAY, PAY, PAY]);
        let run = run_with(world, &[], &script).background();
        waiting(world, 1);
        assert_holds(&world.keyweir(&["approvals"]).finish().ok(), &["POST https://billing.test/v1/payments  "]);
        assert_eq!(world.origin.connections(), 0);
        let find_notice = || run.log().lines().find(|line| line.contains("keyweir approve ")).map(String::from);
        let notice = until("the notice", find_notice);
        assert!(notice.starts_with("keyweir: ") && !notice.contains("warning"), "{notice}");
        let first = answer(world, &["approve"]);
        answer(world, &["deny"]);
        answer(world, &["approve", "--session"]);

        assert_eq!(output(run), "200\n403not_approved\n200\n200\n");
        let seen = world.origin.seen();
        assert!(seen.len() == 3 && seen.iter().all(|seen| seen.header("authorization").ends_with(OTHER_KEY)));
        assert_eq!(outcomes(world), ["once", "denied", "session"]);
        let events: Vec<_> = world.audit(json!({ "id": first["id"] })).iter().map(|it| it["event"].clone()).collect();
        assert_eq!(events, ["approval", "approval", "request", "response"]);
        let late = world.keyweir(&["approve", first["id"].as_str().unwrap()]).finish();
        assert!(late.code == 1 && late.err.contains("no request with the id"), "{late:?}");
    });
}

#[test]
fn no_answer_in_time_is_a_refusal_under_every_spelling() {
    isolated(|world| {
        let wide = BILLING.replace("GET /v1/**", "* /**");
        world.configure(&format!("{wide}[limits]\napproval = '50ms'"));
        let script = statuses(&[
            PAY,
            "-X POST https://billing.test/V1/%70ayments/",
            "-X POST https://billing.test/v1//payments",
            "-H 'x-http-method-override: POST' https://billing.test/v1/payments",
        ]);
        assert_eq!(world.sh(&script).ok(), "403not_approved\n".repeat(4));
        assert_eq!((outcomes(world), world.origin.connections()), (vec![json!("timeout"); 4], 0));
    });
}

#[test]
fn waiting_requests_are_bounded_and_one_whose_client_leaves_is_withdrawn() {
    isolated(|world| {
        world.configure(&format!("{BILLING}[limits]\napprovals_per_session = 2"));
        let mut workload = world.workload();
        workload.sh(&format!("for n in 1 2; do curl -s {PAY} >/dev/null & echo $! >$n; done")).ok();
        waiting(world, 2);
        assert_holds(&workload.sh(&format!("curl -s {PAY}")).ok(), &["approvals_per_session"]);
        workload.sh("kill $(cat 1)").ok();
        waiting(world, 1);
        workload.process.wait();
        assert_eq!((outcomes(world), world.origin.connections()), (vec![json!("withdrawn"); 2], 0));
    });
}

#[test]
fn a_workload_cannot_answer_for_itself() {
    isolated(|world| {
        world.configure(&format!("{BILLING}[providers.local]\nhosts = ['site.test:7070']\nallow = ['* /**']"));
        let mut workload = world.keyweir(&["run", "-c", "../keyweir.toml", "--console=7070", "--", "sh"]).shell();
        workload.sh(&format!("curl -s {PAY} >/dev/null &")).ok();
        let id = waiting(world, 1)[0]["id"].as_str().unwrap().to_owned();
        let state = world.path("state");
        assert_eq!(workload.sh(&format!("keyweir --state-dir {} approve {id}", state.display())).code, 1);
        let to_console = statuses(&["http://127.0.0.1:7070/", "http://site.test:7070/"]);
        assert_eq!(workload.sh(&to_console).out, "000\n403address_not_allowed\n");
        waiting(world, 1);
    });
}

#[test]
fn an_unknown_host_is_not_even_looked_up_before_its_approval_which_holds_for_one_session() {
    isolated(|world| {
        world.configure(&format!("{PROXY}[profiles.agent]\nunknown_hosts = 'ask'"));
        let _gateway = world.serve();
        let together = format!("{0} & {0}; wait; {0}", status("https://docs.test/"));
        let one = guest(world, &["one", "--profile", "agent"], &together).background();
        let request = waiting(world, 2).remove(0);
        assert_eq!(request["scope"], "the host docs.test");
        let other = guest(world, &["other", "--profile", "agent"], &status("https://docs.test/")).background();
        waiting(world, 3);
        assert!(world.dns.asked().is_empty());

        let route = format!("/v1/approvals/{}", request["id"].as_str().unwrap());
        assert_holds(&admin(world, &route, &["--json", r#"{"answer":"always"}"#]).out, &["`once`"]);
        admin(world, &route, &["--json", r#"{"answer":"session"}"#]).ok();
        assert_eq!(output(one), "200\n".repeat(3));
        world.record(json!({ "id": request["id"], "outcome": "session", "by": "api" }));
        assert_eq!(answer(world, &["deny"])["session"], "other");
        assert_eq!(output(other), "403not_approved\n");

        let private = guest(world, &["third", "--profile", "agent"], &status("https://private.test/")).background();
        answer(world, &["approve"]);
        assert_eq!(output(private), "403address_not_allowed\n");
    });
}

#[test]
fn a_rule_that_is_withdrawn_during_the_wait_beats_the_approval() {
    isolated(|world| {
        world.configure(&[PROXY, BILLING].concat());
        let _gateway = world.serve();
        let payer = guest(world, &["payer"], &status(PAY)).background();
        waiting(world, 1);
        world.configure(&[PROXY, &BILLING.replace("/v1/admin/**", "/v1/payments")].concat());
        world.keyweir(&["reload"]).finish().ok();
        answer(world, &["approve"]);
        assert_eq!((output(payer).as_str(), world.origin.connections()), ("403endpoint_not_allowed\n", 0));
    });
}
