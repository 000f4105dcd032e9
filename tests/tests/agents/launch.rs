//! What `keyweir agent` finds and grants. A script stands in for the agent, so these run in `make test`.

use super::{laptop::*, *};

/// Sends a request with whichever placeholder Claude Code would find.
const CALL_CLAUDE: &str = r#"key=${ANTHROPIC_API_KEY:-${CLAUDE_CODE_OAUTH_TOKEN:-$(grep -o 'sk-ant-oat01-[^"]*' ~/.claude/.credentials.json | head -1)}}
    curl -fsS https://api.anthropic.com/v1/models -H "authorization: Bearer $key""#;
const CALL_OPENAI: &str =
    r#"curl -fsS https://api.openai.com/v1/models -H "authorization: Bearer $(grep -o 'sk-[^"]*' ~/.codex/auth.json)""#;
const PUSH: &str = "git commit -qm work --allow-empty && git push origin HEAD:refs/heads/fix";

/// The credential with which a launch reached the provider, and what keyweir said.
#[track_caller]
fn credential_used(world: &World, launch: &mut Command) -> (String, String) {
    let done = launch.finish();
    assert_eq!(done.code, 0, "{done:#?}");
    (world.origin.drain().pop().unwrap().header("authorization").replace("Bearer ", ""), done.err)
}

#[test]
fn a_launch_that_cannot_start_says_why() {
    isolated(|world| {
        let laptop = Laptop::new(world);
        let failure = |arguments: &[&str], code: i32, words: &str| {
            let done = laptop.keyweir(arguments).finish();
            assert_eq!(done.code, code, "{done:#?}");
            assert_has(&done.err, words);
        };
        failure(&["agent", "claude"], 125, "Claude Code has no login and no key");
        failure(&["agent", "codex"], 125, "or set OPENAI_API_KEY");
        assert_eq!(laptop.keyweir(&["agent", "codex"]).finish().err.matches("auth.json").count(), 1);
        for prompt in ["Say hello", "hello", "Hi, there"] {
            failure(&["agent", "claude", "-p", prompt], 125, "keyweir agent claude -- -p");
        }
        failure(&["agent", "cluade"], 125, "the agents are claude, codex");
        failure(&["agent", "claude", "--pull-requests=*/*"], 125, "OWNER/NAME");
        laptop.write(".claude/.credentials.json", "{ cut off");
        failure(&["agent", "claude"], 125, ".credentials.json, which is not JSON");
        laptop.log_in_to_claude();
        failure(&["agent", "claude", "-p", "anthropic"], 125, "names `anthropic`, which needs your API key");
        laptop.outside("rm ~/.local/bin/claude");
        failure(&["agent", "claude"], 127, "there is no `claude` on PATH");
    });
}

#[test]
fn a_subscription_comes_before_a_key_unless_the_user_chooses() {
    isolated(|world| {
        let laptop = Laptop::new(world);
        let with_key = |words: &str| {
            credential_used(world, laptop.agent(words, &[CALL_CLAUDE]).env("ANTHROPIC_API_KEY", ANTHROPIC_KEY))
        };
        assert_eq!(with_key("claude").0, ANTHROPIC_KEY);
        laptop.log_in_to_claude();
        let (credential, said) = with_key("claude");
        assert_eq!(credential, TOKEN);
        assert_has(&said, "uses your subscription login; to use your API key instead, pass -p anthropic");
        assert_eq!(with_key("claude -p anthropic").0, ANTHROPIC_KEY);
        world.write("own.key", OTHER_KEY);
        world.configure("[providers.anthropic]\nsecret = 'file:own.key'");
        assert_eq!(with_key("claude").0, OTHER_KEY);
        assert_eq!(with_key("claude -p npm=npm.test").0, OTHER_KEY);
    });
}

#[test]
fn a_key_that_the_agent_has_saved_is_used_and_stays_unread() {
    isolated(|world| {
        let laptop = Laptop::new(world);
        let key = "sk-proj-madeUpSavedKey0123456789abcdefghij";
        let saved = [
            ("claude", CALL_CLAUDE, ".claude.json", json!({ "primaryApiKey": key })),
            ("claude", CALL_CLAUDE, ".claude/settings.json", json!({ "env": { "ANTHROPIC_API_KEY": key } })),
            ("codex", CALL_OPENAI, ".codex/auth.json", json!({ "OPENAI_API_KEY": key })),
        ];
        for (agent, call, file, contents) in saved {
            laptop.write(file, format!("\u{feff}{contents}\r\n"));
            assert_eq!(credential_used(world, &mut laptop.agent(agent, &[call])).0, key, "{file}");
            let seen = laptop.sh(agent, &format!("env; cat ~/{file}")).ok();
            assert!(seen.contains('{') && !seen.contains(key), "{seen}");
            laptop.outside(&format!("rm ~/{file}"));
        }
    });
}

#[test]
fn it_adds_to_a_file_a_profile_and_a_trusted_project() {
    isolated(|world| {
        let laptop = Laptop::new(world);
        laptop.log_in_to_claude();
        let both = format!("{CALL_CLAUDE} && curl -fsS https://site.test/");
        world.configure(OPEN_SITE);
        laptop.sh("claude", &both).ok();

        let rules = std::fs::read_to_string(world.path("keyweir.toml")).unwrap();
        laptop.write("project/keyweir.toml", rules.replace("origin-ca", "../../origin-ca"));
        let in_project = || laptop.keyweir(&["agent", "claude", "--", &both]).finish();
        assert_eq!(in_project().err.matches("is not trusted").count(), 1);
        laptop.keyweir(&["trust"]).finish().ok();
        in_project().ok();

        world.configure(&format!("{OPEN_SITE}[profiles.web]\nproviders = ['site']"));
        laptop.sh("claude --profile web", &both).ok();
        // The agent's variables give way to a provider's, and so does its login.
        world.configure(
            "[providers.site]\nhosts = ['site.test']\nallow = ['* /**']\n\
             set_env = { ANTHROPIC_BASE_URL = 'https://site.test', ENABLE_CLAUDEAI_MCP_SERVERS = 'true' }",
        );
        let script =
            "echo $ENABLE_CLAUDEAI_MCP_SERVERS $CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC; cat ~/.claude/.cred*";
        assert_eq!(laptop.sh("claude", script).out, "true 1\n");
    });
}

#[test]
fn codex_gets_its_announcements_and_nothing_else_from_their_host() {
    isolated(|world| {
        let script = "cd /tmp; at=https://raw.githubusercontent.com/openai/codex/main; tip=$at/announcement_tip.toml
            curl -s $tip; curl -s $tip -d data; curl -s $at/README.md";
        Laptop::new(world).agent("codex", &[script]).env("OPENAI_API_KEY", OTHER_KEY).finish().ok();
        let arrived: Vec<String> =
            world.origin.seen().iter().map(|seen| format!("{} {}", seen.method, seen.target)).collect();
        assert_eq!(arrived, ["GET /openai/codex/main/announcement_tip.toml"]);
    });
}

#[test]
fn codex_reaches_no_socket_from_outside_with_its_own_sandbox_or_without() {
    isolated(|world| {
        let laptop = Laptop::new(world);
        let _daemon = std::os::unix::net::UnixListener::bind(world.path("home/project/daemon.sock")).unwrap();
        let knock = "curl -sm5 --unix-socket daemon.sock http://daemon.test/; echo $?";
        for arguments in [&[knock][..], &["-s", "workspace-write", knock]] {
            // curl's code for a failure to connect. Once connected, it would give up with 28.
            assert_eq!(laptop.agent("codex", arguments).env("OPENAI_API_KEY", OTHER_KEY).finish().ok(), "7\n");
        }
    });
}

/// Clones `team/app` from the stand-in GitHub, and logs the user in to Claude Code.
fn with_clone(world: &World) -> Laptop<'_> {
    let laptop = Laptop::new(world);
    git_server::serve(world, true);
    laptop.log_in_to_claude();
    laptop.outside("git pull -q ../../repositories/team/app.git && git remote add origin git@github.com:team/app.git");
    laptop
}

#[test]
fn the_login_of_gh_is_used_only_where_github_is_asked_for() {
    isolated(|world| {
        if !have("gh") {
            return;
        }
        let laptop = with_clone(world);
        assert_has(&laptop.sh("claude -p github", "true").err, "there is no login for github.com");
        assert_has(&laptop.sh("claude --pull-requests", "true").err, "needs a login for github.com");
        laptop.log_in_to_gh();
        assert_ne!(laptop.sh("claude", "git fetch").code, 0);
        let seen = laptop.sh("claude -p github", "git fetch && gh auth token && env; cat ~/.config/gh/*; git log").ok();
        assert!(seen.contains("ghp_") && !seen.contains(OTHER_KEY), "{seen}");
        // The command that reads the token is in no file, so the configuration need not be hidden.
        assert_has(&laptop.sh("claude -p github", "cat ../../keyweir.toml").ok(), "[upstream]");
        assert_has(&laptop.sh("claude -p github", PUSH).err, "not in the `write` list");

        // A `gh` that the agent could have written is never run outside.
        laptop.write("project/bin/gh", "#!/bin/sh\ntouch ~/ran\n");
        laptop.outside("chmod +x bin/gh");
        let path = format!("{0}/bin:{0}/../.local/bin:/usr/sbin:/usr/bin", laptop.project);
        laptop.agent("claude -p github", &["git fetch"]).env("PATH", path).finish().ok();
        assert!(!world.path("home/ran").exists());
    });
}

#[test]
fn pull_requests_are_granted_on_the_remote_that_the_user_set() {
    isolated(|world| {
        let laptop = with_clone(world);
        let sh = |words: &str, script: &str| laptop.agent(words, &[script]).env("GH_TOKEN", OTHER_KEY).finish();
        let done = sh("claude --pull-requests", &format!("{PUSH} && git push origin main"));
        assert_has(&done.err, "granted on team/app");
        assert_has(&done.err, "it is a main branch");
        assert_eq!(git_server::refs(world), ["refs/heads/fix work", "refs/heads/main second"]);

        sh("claude", "git remote set-url origin https://github.com/team/payroll").ok();
        let done = sh("claude --pull-requests", PUSH);
        assert_eq!(done.code, 125);
        assert_has(&done.err, "is now team/payroll, but was team/app");
        sh("claude --pull-requests=team/payroll", PUSH).ok();
        assert_has(&sh("claude --pull-requests", "true").err, "granted on team/payroll");
    });
}

#[test]
fn a_file_that_asks_for_a_missing_key_leads_to_the_login_that_exists() {
    isolated(|world| {
        let laptop = Laptop::new(world);
        laptop.log_in_to_claude();
        world.configure("[providers.anthropic]");
        assert_has(&laptop.sh("claude", "true").err, "to use your subscription login instead, pass -p claude-login");
        assert_eq!(credential_used(world, &mut laptop.agent("claude -p claude-login", &[CALL_CLAUDE])).0, TOKEN);
    });
}
