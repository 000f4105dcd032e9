//! The console on the admin API's listener, in a real browser.

use keyweir_tests::{identity_provider::ISSUER, *};
use serde_json::json;

use crate::{browser::Browser, scene::*};

const CONSOLE: &str = "http://127.0.0.1:9900/";
const TEAMS: &str = "[listen]\nproxy = '127.0.0.1:3128'\nadmin = '127.0.0.1:9900'\n\
    [prices]\nm = { input = 10000, output = 10000 }\n\
    [budgets.team-a]\nmoney = 2\nper = 'day'\n[budgets.team-b]\ntokens = 5000\n\
    [profiles.team-a]\nproviders = ['anthropic', 'billing', 'site']\nbudgets = ['team-a']\n\
    [profiles.team-b]\nproviders = ['anthropic', 'billing', 'site']\nbudgets = ['team-b']\n";
/// Two names that differ only in the last of their 64 characters start with this.
const LONG_NAME: &str = "nightly-dependency-update-for-the-payments-service-attempt-no-0";

/// Starts `serve` with a token for each of these roles, which is named for its role and held to `team-a`.
fn serve(world: &World, roles: &[&str], rest: &str) -> Background {
    let table = |role: &&str| {
        world.write(role, token(role));
        format!("[admin.tokens.{role}]\nsecret = 'file:{role}'\nrole = '{role}'\nprofiles = ['team-a']\n")
    };
    world.configure(
        &[TEAMS, ANTHROPIC, BILLING, OPEN_SITE, &roles.iter().map(table).collect::<String>(), rest].concat(),
    );
    world.serve()
}

fn token(role: &str) -> String {
    format!("made-up-token-of-the-{role}")
}

fn log_in(browser: &mut Browser, token: &str) {
    browser.type_in("#token", token);
    browser.press("Enter");
}

fn open_page(browser: &mut Browser, name: &str) {
    browser.click(&format!("nav a[href='#/{name}']"));
    browser.wait_for_count(&format!("nav a[href='#/{name}'][aria-current]"), 1);
}

fn task(world: &World, name: &str, profile: &str, options: &[&str], script: &str) -> std::process::Command {
    guest(world, &[&[name, "--profile", profile], options].concat(), script)
}

#[test]
fn a_person_logs_in_at_the_issuer_answers_by_keyboard_and_logs_out() {
    isolated(|world| {
        let Some(_provider) = identity_provider::start(world, &[("oncall", &["oncall"]), ("guest", &[])]) else {
            return;
        };
        let oidc =
            format!("[admin.oidc]\nissuer = '{ISSUER}'\nclient_id = 'keyweir'\nclient_secret = 'env:OTHER_KEY'\n");
        let _gateway = serve(world, &["viewer"], &format!("{oidc}roles = {{ approver = ['oncall'] }}\n"));
        let tasks = [1, 2].map(|number| {
            let pay = status(&format!("{PAY}?card=4242 --json '{{\"note\": \"<img src=x>\"}}'"));
            let task = task(world, &format!("{LONG_NAME}{number}"), "team-a", &[], &pay).background();
            waiting(world, number);
            task
        });
        let Some(mut browser) = Browser::open(world, &format!("{CONSOLE}#/approvals")) else { return };
        browser.wait_for("#login", "single sign-on");
        browser.inspect("login");
        browser.press("Enter");
        browser.click("button[value=guest]");
        browser.wait_for("#trouble", "guest@corp.test");
        browser.click("#oidc");
        browser.click("button[value=oncall]");
        browser.wait_for("#account", "oncall@corp.test");
        assert_eq!(browser.evaluate("location.href + document.cookie"), format!("{CONSOLE}#/approvals"));

        let inbox = browser.wait_for("#inbox", "waits until");
        assert_holds(&inbox, &[&format!("{LONG_NAME}1"), &format!("{LONG_NAME}2"), "?card=4242", "<img src=x>"]);
        browser.wait_for("#footnote", "No request has been answered yet.");
        browser.tab_to("#approvals .once");
        browser.press("Enter");
        browser.wait_for_count("#approvals li", 1);
        // The next request has the focus, but none of its buttons, so a second Enter does nothing.
        assert!(browser.has_focus_on("#approvals li"));
        browser.press("Enter");
        browser.tab_to("#approvals .denies");
        browser.press("Enter");
        browser.wait_for_count("#inbox", 0);
        assert!(browser.has_focus_on("#notice") && browser.text("#notice").starts_with("You denied"));
        assert_eq!(tasks.map(output), ["200\n", "403not_approved\n"]);
        assert_holds(
            &browser.wait_for("#requests", "denied by oncall@corp.test"),
            &["allowed once by oncall@corp.test"],
        );
        browser.inspect("approvals");
        open_page(&mut browser, "acts");
        browser.wait_for("#requests", "logged in oncall@corp.test");
        browser.inspect("acts");

        let login = browser.evaluate("localStorage.token");
        let status_of_login = || {
            let call = ["-so", "/dev/null", "-w", "%{http_code}", "--oauth2-bearer", login.as_str().unwrap()];
            world.command("curl").args(call).arg(format!("{CONSOLE}v1/sessions")).finish().ok()
        };
        assert_eq!(status_of_login(), "200");
        browser.click("#log-out");
        browser.wait_for("#login", "single sign-on");
        assert_eq!(
            (status_of_login().as_str(), browser.evaluate("document.querySelector('.row')")),
            ("401", json!(null))
        );
    });
}

#[test]
fn a_viewer_finds_their_teams_sessions_and_spending_and_nothing_of_another() {
    isolated(|world| {
        // The day's budget must not renew before the page shows it.
        let left_of_day = 86_400 - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400;
        if left_of_day < 120 {
            std::thread::sleep(std::time::Duration::from_secs(left_of_day + 1));
        }
        let _gateway = serve(world, &["viewer", "approver"], "");
        let ask = message_with_tool(world, "custom");
        let label = "ticket=<b>42</b> & \"more\"";
        let options = ["--label", label, "--budget", "money=1", "--narrow", "site.allow=['GET /docs/**']"];
        task(world, "fix", "team-a", &options, &format!("{ask}; {}", status("https://site.test/x"))).finish().ok();
        world.keyweir(&["session", "revoke", "fix"]).finish().ok();
        // Another team takes the same name.
        let theirs = format!("{ask}; {}; {}", status("https://site.test/theirs"), status(PAY));
        let _theirs = task(world, "fix", "team-b", &["--label", label], &theirs).background();
        waiting(world, 1);
        let _ours = task(world, "pay", "team-a", &["--label", "ticket=7"], &status(PAY)).background();
        waiting(world, 2);

        let Some(mut browser) = Browser::open(world, CONSOLE) else { return };
        log_in(&mut browser, "a-wrong-token");
        browser.wait_for("#trouble", "does not know this token");
        browser.complaints.clear();
        log_in(&mut browser, &token("viewer"));
        browser.wait_for("#inbox", "An approver can answer it.");
        assert!(!browser.wait_for("#requests", "site.test/x").contains("theirs"));
        browser.wait_for("#chart-tokens", "19");
        assert_eq!(
            ["#approvals li", "#sessions li", "#inbox button, aside button"].map(|it| browser.count(it)),
            [1, 1, 0]
        );
        browser.inspect("traffic");
        browser.type_in("#label", "ticket=7");
        browser.wait_for("#footnote", "Nothing in the log matches.");
        browser.type_in("#label", label);
        browser.wait_for_count(".row", 2);

        open_page(&mut browser, "budgets");
        assert!(!browser.wait_for("#budgets", "0.19 of 2.00").contains("team-b"));
        assert_eq!([".budget .bars i", ".budget .bars i:not(.empty)"].map(|bars| browser.count(bars)), [30, 1]);
        browser.inspect("budgets");
        open_page(&mut browser, "sessions");
        browser.wait_for("#sessions-note", "1 active, 1 ended.");
        browser.inspect("sessions");
        browser.type_in("#session-search", label);
        browser.wait_for("#sessions-note", "0 active, 1 ended.");
        browser.click("#all-sessions a");
        assert_holds(&browser.wait_for("#session", "revoked"), &[label, "0.19 of 1.00", "allow GET /docs/**", "uid:0"]);
        assert!(!browser.wait_for("#requests", "api.anthropic.com").contains("theirs"));
        browser.inspect("session");
        assert_eq!((browser.count("main .labels b"), &browser.complaints[..]), (0, &[][..]));

        // A task that is tried again at once has a trail of its own.
        for attempt in ["one", "two"] {
            task(world, "retry", "team-a", &[], &status(&format!("https://site.test/{attempt}"))).finish().ok();
            world.keyweir(&["session", "revoke", "retry"]).finish().ok();
        }
        browser.go(&format!("{CONSOLE}#/sessions/retry"));
        assert!(!browser.wait_for("#requests", "site.test/two").contains("/one"));
        browser.click("#session .labels a");
        assert!(!browser.wait_for("#requests", "site.test/one").contains("/two"));

        world.record(json!({ "event": "access", "outcome": "logged_in", "actor": "viewer" }));
        let configuration = std::fs::read_to_string(world.path("keyweir.toml")).unwrap();
        world
            .write("keyweir.toml", configuration.replace("role = 'viewer'\nprofiles = ['team-a']", "role = 'metrics'"));
        world.keyweir(&["reload"]).finish().ok();
        browser.wait_for("#login", "Log in");
        assert!(!browser.evaluate("document.body.textContent").to_string().contains("<b>42"));
    });
}

#[test]
fn a_long_waiting_body_and_a_capture_are_read_on_a_click() {
    isolated(|world| {
        let _gateway = serve(world, &["admin"], "[capture]\nbodies = '1MiB'\n");
        world.write("home/long.txt", format!("<img src=x>\n{}\nthe\u{202e}end", "filler ".repeat(4000)));
        let _task = task(world, "pay", "team-a", &[], &status(&format!("{PAY} --data-binary @long.txt"))).background();
        let Some(mut browser) = Browser::open(world, CONSOLE) else { return };
        log_in(&mut browser, &token("admin"));
        browser.wait_for("#inbox", "This is not the whole body.");
        browser.inspect("body");
        browser.click("#inbox .content button");
        assert!(!browser.wait_for("#inbox", r"the\u{202e}end").contains("not the whole body"));
        browser.click("#approvals .once");

        browser.wait_for("#requests .result", "200");
        browser.click(".row summary");
        assert!(world.audit(json!({ "outcome": "capture_read" })).is_empty());
        browser.click(".show-capture");
        let capture = browser.wait_for(".capture", "Response");
        assert_holds(&capture, &["POST https://billing.test/v1/payments", "<img src=x>", r#"{"ok":true}"#]);
        assert!(!capture.contains(OTHER_KEY) && browser.has_focus_on(".capture"));
        browser.evaluate("document.querySelector('.row').scrollIntoView()");
        browser.inspect("capture");
        assert_eq!(world.audit(json!({ "outcome": "capture_read", "actor": "admin" })).len(), 1);
        assert_eq!((browser.count("main img"), &browser.complaints[..]), (0, &[][..]));
    });
}

#[test]
fn history_comes_from_the_log_however_old_it_is_and_however_much_came_after() {
    isolated(|world| {
        let gateway = serve(world, &["viewer"], "");
        task(world, "early", "team-a", &[], &status("https://site.test/the-first")).finish().ok();
        gateway.signal(nix::sys::signal::Signal::SIGTERM);
        assert_eq!({ gateway }.wait(), 0);
        backdate_log(world);
        let _gateway = world.serve();
        task(world, "busy", "team-a", &[], "curl -s 'https://site.test/[1-2100]' >/dev/null").finish().ok();

        let Some(mut browser) = Browser::open(world, CONSOLE) else { return };
        log_in(&mut browser, &token("viewer"));
        browser.wait_for("#requests", "site.test/2100");
        browser.wait_for("#footnote", "read back to");
        let shown = browser.count(".row");
        browser.tab_to("#older");
        browser.press("Enter");
        browser.wait_for_count(".row", shown + 100);
        assert!(browser.has_focus_on("#older"));
        browser.click("#range label:has([value='21600'])");
        browser.wait_for_count("#chart-requests strong[title='2,101']", 1);
        browser.type_in("#search", "the-first");
        browser.wait_for_count(".row", 1);
        assert_holds(&browser.text(".row"), &["early", "site.test/the-first", "200"]);

        // A row keeps the focus, and stays unfolded, when its response comes.
        let (release, released) = tokio::sync::watch::channel(false);
        world.origin.route("/slow", move |_| {
            let mut released = released.clone();
            async move { (released.wait_for(|is| *is).await.is_ok(), origin::reply(418, &[], "")).1 }
        });
        browser.type_in("#search", "/slow");
        let _slow = task(world, "patient", "team-a", &[], &status("https://site.test/slow")).background();
        browser.wait_for("#requests", "under way");
        browser.tab_to(".row summary");
        browser.press("Enter");
        release.send(true).unwrap();
        browser.wait_for("#requests", "418");
        assert!(browser.has_focus_on(".row[open] summary"));
        assert_eq!(browser.complaints, [""; 0]);
    });
}

/// Makes the records of the first chain three days old. Only `audit verify` could tell.
fn backdate_log(world: &World) {
    let day = world.command("date").args(["-u", "+%F", "-d", "3 days ago"]).finish().ok();
    let script = format!(r#"s/"time":"[0-9-]*T/"time":"{}T/"#, day.trim());
    world.command("sed").args(["-i", &script, "../state/audit/00000001/000001.jsonl"]).finish().ok();
}
