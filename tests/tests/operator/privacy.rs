//! What a workload learns of the gateway's other users, and what the records keep of a workload's own tokens.

use keyweir_tests::*;
use serde_json::json;

use crate::scene::*;

const PROXY: &str = "[listen]\nproxy = '127.0.0.1:3128'\n";

#[test]
fn a_session_whose_profile_is_gone_learns_no_other_profile() {
    isolated(|world| {
        let profile = |name: &str| format!("[profiles.{name}]\nproviders = ['site']\n");
        world.configure(&[PROXY, OPEN_SITE, &profile("red"), &profile("rival")].concat());
        let _gateway = world.serve();
        let mut request = guest(world, &["one", "--profile", "red"], "curl -s https://site.test/");
        world.configure(&[PROXY, OPEN_SITE, &profile("rival")].concat());
        world.keyweir(&["reload"]).finish().ok();
        let refusal = request.finish().ok();
        assert!(refusal.contains("host_not_allowed") && !refusal.contains("rival"), "{refusal}");
    });
}

#[test]
fn where_a_secret_is_kept_goes_to_the_log_and_not_to_the_workload() {
    isolated(|world| {
        world.configure(&BILLING.replace("env:OTHER_KEY", "file:vaults/rival.key"));
        let script = "curl -s -H \"authorization: Bearer $BILLING_TOKEN\" https://billing.test/v1/a";
        let refusal = world.sh(script).ok();
        assert!(refusal.contains("credential_unavailable") && !refusal.contains("rival"), "{refusal}");
        assert_holds(world.record(json!({ "event": "request" }))["detail"].as_str().unwrap(), &["rival.key"]);

        let upstream = "[upstream]\nproxy = 'http://127.0.0.1:9'\nproxy_login = 'file:vaults/rival.key'\n";
        world.configure(&[OPEN_SITE, upstream].concat());
        let refusal = world.sh("curl -s https://site.test/").ok();
        assert!(refusal.contains("upstream_connect") && !refusal.contains("rival"), "{refusal}");
    });
}

#[test]
fn a_shared_budget_does_not_say_what_others_have_spent() {
    isolated(|world| {
        let profile = "[profiles.team]\nproviders = ['anthropic']\nshared_budget = { requests = 1 }\n";
        world.configure(&[ANTHROPIC, profile].concat());
        run_with(world, &["--profile", "team"], MESSAGE).finish().ok();
        let refusal = run_with(world, &["--profile", "team"], MESSAGE).finish().ok();
        assert!(refusal.contains("`shared_budget` has no requests left") && !refusal.contains("1 of 1"), "{refusal}");
    });
}

#[test]
fn a_token_in_a_path_is_in_no_record_approval_or_summary() {
    isolated(|world| {
        let hook = "/services/T0001/B0002/madeUpCANARY0123456789ab";
        world.configure(&format!(
            "[providers.site]\nhosts = ['site.test']\nallow = ['POST {hook}']\nask = ['PUT /**']\n"
        ));
        let bot = "https://site.test/bot123456789:AAmadeUpCANARYmadeUp0123456789abcdef/getMe";
        let script = statuses(&[&format!("-X POST https://site.test{hook}"), bot, &format!("-X PUT {bot}")]);
        let mut run = run_with(world, &[], &script).background();
        let approval = waiting(world, 1).remove(0);
        assert_eq!(approval["url"], "https://site.test/bot123456789:[token]/getMe");
        world.keyweir(&["approve", approval["id"].as_str().unwrap()]).finish().ok();
        run.wait();
        assert_eq!(world.origin.seen()[0].target, hook);
        assert_holds(&run.log(), &["GET /bot123456789:*/getMe"]);
        let shown = run.log() + &world.keyweir(&["audit", "--json"]).finish().ok();
        assert!(!shown.contains("CANARY"), "{shown}");
    });
}
