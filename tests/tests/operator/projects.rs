//! A project's keyweir.toml, and `keyweir trust`.

use std::{fs, io::Write};

use keyweir_tests::*;

use crate::scene::*;

const UPSTREAM: &str = "[upstream]\nca_file = '~/../origin-ca.pem'\nallow_networks = ['127.0.0.10']\n";
const FILE: &str = "home/project/keyweir.toml";

/// keyweir in a subdirectory of the project.
fn below(world: &World, arguments: &[&str]) -> Done {
    let directory = world.path("home/project/src/deep");
    fs::create_dir_all(&directory).unwrap();
    world.keyweir(arguments).current_dir(directory).finish()
}

fn fetch_site(world: &World) -> Done {
    below(world, &["run", "--", "sh", "-c", &status("https://site.test/")])
}

#[test]
fn a_projects_file_is_found_from_below_and_used_only_while_it_is_trusted() {
    isolated(|world| {
        world.write(FILE, [OPEN_SITE, UPSTREAM].concat());
        let untrusted = fetch_site(world);
        assert_holds(&untrusted.err, &["project/keyweir.toml is not used", "`keyweir trust`"]);
        assert_eq!(untrusted.ok(), "403host_not_allowed\n");

        below(world, &["trust"]).ok();
        assert_eq!(fetch_site(world).ok(), "200\n");
        assert_ne!(below(world, &["run", "--", "sh", "-c", "echo >>../../keyweir.toml"]).code, 0);

        below(world, &["trust", "--revoke"]).ok();
        assert_eq!(fetch_site(world).ok(), "403host_not_allowed\n");
        assert_eq!(below(world, &["trust", "--revoke"]).code, 1);
    });
}

#[test]
fn the_providers_that_a_flag_leaves_out_are_named_with_a_flag_that_keeps_them() {
    isolated(|world| {
        world.write(FILE, [OPEN_SITE, BILLING, UPSTREAM].concat());
        below(world, &["trust"]).ok();
        let fetch = |flags: &[&str]| {
            below(world, &[&["run"], flags, &["--", "sh", "-c", &status("https://site.test/")]].concat())
        };
        let narrowed = fetch(&["-p", "anthropic"]);
        assert_holds(&narrowed.err, &["`-p` leaves out the project's other providers", "add -p billing,site\n"]);
        assert_eq!(narrowed.ok(), "403host_not_allowed\n");
        for flags in [&["-p", "anthropic", "-p", "billing,site"][..], &[]] {
            let whole = fetch(flags);
            assert!(whole.out == "200\n" && !whole.err.contains("leaves out"), "{whole:?}");
        }
    });
}

#[test]
fn the_credentials_of_a_trusted_file_are_checked_where_no_gateway_runs() {
    isolated(|world| {
        world.write(FILE, BILLING);
        assert_holds(&below(world, &["credentials"]).err, &["no gateway answers"]);
        below(world, &["trust"]).ok();
        // A killed gateway leaves its socket.
        drop(std::os::unix::net::UnixListener::bind(world.path("state/admin.sock")).unwrap());
        assert_holds(&below(world, &["credentials"]).ok(), &["billing", "env:OTHER_KEY"]);
    });
}

#[test]
fn an_untrusted_file_has_no_effect_and_flags_work_beside_it() {
    isolated(|world| {
        let greedy = "[providers.anthropic]\nsecret = 'exec:touch ran'\n[run]\nreport = 'report.json'\n";
        for text in [greedy.as_bytes(), b"not [ TOML \xff"] {
            world.write(FILE, text);
            assert_eq!(below(world, &["run", "-p", "anthropic", "--", "echo", "hello"]).ok(), "hello\n");
            assert_eq!(fs::read_dir(world.path("home/project")).unwrap().count(), 2);
        }
        assert_eq!(below(world, &["trust"]).code, 1);

        world.write(FILE, [OPEN_SITE, UPSTREAM].concat());
        let named = below(world, &["run", "-c", "../../keyweir.toml", "--", "sh", "-c", &status("https://site.test/")]);
        assert!(named.out == "200\n" && !named.err.contains("trust"), "{named:?}");
    });
}

#[test]
fn any_change_to_the_file_or_to_what_it_includes_needs_trust_again() {
    isolated(|world| {
        world.write(FILE, ["include = ['rules/*.toml']\n", UPSTREAM].concat());
        let included = world.write("home/project/rules/site.toml", OPEN_SITE);
        let changes: [&dyn Fn(); 4] = [
            &|| drop(world.write(FILE, ["include = ['rules/*.toml'] # changed\n", UPSTREAM].concat())),
            &|| drop(world.write("home/project/rules/site.toml", OPEN_SITE.replace("* /**", "GET /**"))),
            &|| drop(world.write("home/project/rules/z.toml", "")),
            &|| fs::remove_file(&included).unwrap(),
        ];
        for change in changes {
            below(world, &["trust"]).ok();
            assert_eq!(fetch_site(world).ok(), "200\n");
            change();
            let stopped = fetch_site(world);
            assert!(stopped.code == 125 && stopped.err.contains("has changed since it was trusted"), "{stopped:?}");
        }
        fs::remove_file(world.path(FILE)).unwrap();
        assert_holds(&fetch_site(world).err, &["was trusted, and is gone"]);
        below(world, &["trust", "--revoke"]).ok();
    });
}

#[test]
fn trust_does_not_pass_to_a_copy_and_a_nearer_untrusted_file_displaces_nothing() {
    isolated(|world| {
        let text = [OPEN_SITE, UPSTREAM].concat();
        world.write(FILE, &text);
        below(world, &["trust"]).ok();
        world.write("home/project/src/keyweir.toml", "");
        assert_eq!(fetch_site(world).ok(), "200\n");

        world.write("home/copy/keyweir.toml", &text);
        let mut explain = world.keyweir(&["explain", "GET", "https://site.test/"]);
        assert_eq!(explain.current_dir(world.path("home/copy")).finish().code, 1);
    });
}

#[test]
fn trust_shows_all_that_is_granted_as_plain_text_and_runs_nothing() {
    isolated(|world| {
        let run = "[run]\nallow = ['docs.test']\nreport = \"out\\u001b[2J.json\"\nconfine = true\n\
            read = ['~/notes']\nwrite = ['../cache']\nhide = ['*.key']\npass_socket = ['/run/db.sock']\n\
            pass_env = ['MY_TOKEN']\nhost_ports = [5432]\npublish = [3000]\n";
        world.write(FILE, ["include = ['more.toml']\n", ANTHROPIC, BILLING, run].concat());
        let more = "[providers.tool]\nhosts = ['tool.test']\nallow = ['GET /']\nsecret = 'exec:touch ran'\n\
            inject = ['bearer']\nenv = ['TOOL_TOKEN']\n";
        world.write("home/project/more.toml", more);
        let shown = below(world, &["trust"]).ok();
        assert_holds(&shown, &["reach api.anthropic.com", "the key in env:ANTHROPIC_API_KEY", "reach docs.test"]);
        assert_holds(&shown, &["billing.test with the key in env:OTHER_KEY", "more.toml sets:", "exec:touch ran"]);
        assert_holds(&shown, &["outside the sandbox", "replace the file"]);
        assert_holds(&shown, &["run.confine = true", "*.key", "connect to /run/db.sock", "see the variable MY_TOKEN"]);
        assert_holds(&shown, &["home/notes", "home/project/../cache", "reach port 5432", "serve port 3000"]);
        assert!(!shown.contains(['\u{1b}']) && !shown.contains(OTHER_KEY), "{shown}");
        assert!(!world.path("home/project/ran").exists());
    });
}

#[test]
fn on_a_terminal_trust_asks_and_records_only_what_it_showed() {
    isolated(|world| {
        if !have("script") {
            return;
        }
        let answer = |word: &str, meanwhile: &dyn Fn()| {
            let log = world.write("typescript", "");
            let mut terminal = world.keyed_command("script");
            terminal.args(["-qfec", "keyweir trust"]).arg(&log).current_dir(world.path("home/project"));
            let mut terminal = terminal.background();
            until("the question", || fs::read_to_string(&log).unwrap().contains("[y/N]").then_some(()));
            meanwhile();
            writeln!(terminal.child.stdin.as_mut().unwrap(), "{word}").unwrap();
            terminal.wait()
        };
        world.write(FILE, UPSTREAM);
        assert_eq!(answer("", &|| ()), 1);
        assert_holds(&fetch_site(world).err, &["is not trusted"]);
        assert_eq!(answer("y", &|| drop(world.write(FILE, [OPEN_SITE, UPSTREAM].concat()))), 0);
        assert_holds(&fetch_site(world).err, &["has changed since it was trusted"]);
    });
}

#[test]
fn a_confined_command_cannot_change_the_trusted_file_or_the_script_of_a_secret() {
    isolated(|world| {
        let provider = BILLING.replace("env:OTHER_KEY", "exec:sh tools/key.sh");
        world.write(FILE, [&provider, UPSTREAM, "[run]\nconfine = true\n"].concat());
        let script = world.write("home/project/tools/key.sh", "echo $OTHER_KEY");
        below(world, &["trust"]).ok();
        let run = |script: &str| {
            let mut run = world.keyweir(&["run", "--", "sh", "-c", script]);
            run.current_dir(world.path("home/project")).finish()
        };
        run(&format!("touch tools/other; {}", status("https://billing.test/v1/a"))).ok();
        for attempt in ["echo id >tools/key.sh", "rm tools/key.sh", "mv tools old", "rm keyweir.toml"] {
            assert_ne!(run(attempt).code, 0, "{attempt}");
        }
        assert_eq!(fs::read_to_string(script).unwrap(), "echo $OTHER_KEY");
    });
}
