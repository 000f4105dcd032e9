//! Follows each remedy that keyweir can print, and sees the request then pass.

mod user;

use std::{
    io::{Read, Write},
    net::TcpListener,
};

use keyweir::inspect::advice::Change;
use keyweir_tests::*;

use self::user::Setup;
use crate::scene::*;

const GITHUB: &str = "[providers.github]\n";
const MCP: &str = "[providers.tools]\nhosts = ['mcp.test']\ndialect = 'mcp'\ntools = ['read']\n";
const JSON: &str = "-H 'content-type: application/json' -d";

/// Makes a test for each kind of [`Change`]. Every setup in it must be cured, by a remedy that has that kind.
macro_rules! cases {
    ($($name:ident($world:ident): $kind:pat => [$($setup:expr),+ $(,)?])*) => {
        #[expect(dead_code, reason = "it stops compiling when a kind of change has no case")]
        fn every_kind_has_a_case(change: &Change) {
            match change { $($kind => {})* }
        }

        $(#[test]
        fn $name() {
            isolated(|$world| {
                $({
                    let mut setup = $setup;
                    assert!(setup.follow().iter().any(|change| matches!(change, $kind)), "{}", setup.remedy);
                })+
            });
        })*
    };
}

cases! {
    allowing_a_host(world): Change::AllowHost(_) => [
        request(world, ANTHROPIC, &[], "https://docs.test/a"),
        request(world, ANTHROPIC, &["-p", "anthropic"], "http://docs.test/a"),
    ]
    replacing_an_allowed_host_with_a_relay(world): Change::DisallowHost(_) => [
        Setup::run(world, Some(""), &["--allow", "db.test:5432"], &service_and_greeting(5432)),
    ]
    picking_a_provider(world): Change::PickProvider(_) => [
        request(world, &[ANTHROPIC, BILLING].concat(), &["-p", "anthropic"], "https://billing.test/v1/a"),
        request(world, &[ANTHROPIC, BILLING].concat(), &["-p", "anthropic"], "https://billing.test/v2/a"),
        request(world, "[profiles.p]\nproviders = ['anthropic']", &["--profile", "p"], "https://api.openai.com/v1/models"),
        request(world, "", &["-p", "anthropic"], "-A npm/10.0.0 https://packages.test/left-pad"),
        request(world, "", &["-p", "pypi=index.test"], "-A pip/25.0 https://files.test/a/six-1.0.tar.gz"),
        Setup::run(world, Some(""), &["-p", "anthropic"], &service_and_greeting(5432)),
    ]
    adding_a_provider(world): Change::AddTable { .. } => [
        request(world, ANTHROPIC, &[], "https://api.openai.com/v1/models"),
        request(world, ANTHROPIC, &[], "-A cargo/1.95.0 https://packages.test/config.json"),
        Setup::serve(world, ANTHROPIC, &[], &status(&format!("--proxy $https_proxy http://{PRIVATE}/"))),
        Setup::run(world, Some(ANTHROPIC), &[], &service_and_greeting(5432)),
    ]
    replacing_a_provider_with_a_relay(world): Change::RemoveTable(_) => [
        Setup::run(world, Some("[providers.db]\nhosts = ['db.test:5432']\nallow = ['* /**']"), &[], &service_and_greeting(5432)),
    ]
    adding_a_key(world): Change::SetList { .. } => [
        request(world, ANTHROPIC, &[], "https://api.anthropic.com/v1/files/file_011CNha8iCJcU1wXNR6q4V8w"),
        request(world, ANTHROPIC, &[], "https://api.anthropic.com/v1/a%2Fb%20c"),
        request(world, ANTHROPIC, &[], "https://platform.claude.com/v1/other"),
        request(world, ANTHROPIC, &[], "-F file=@/etc/hosts https://api.anthropic.com/v1/files"),
        request(world, ANTHROPIC, &[], &format!("{JSON} '{{\"messages\":[{{\"content\":[{{\"source\":{{\"type\":\"url\"}}}}]}}]}}' https://api.anthropic.com/v1/messages")),
        request(world, GITHUB, &[], "-X PUT https://api.github.com/repos/team/app/pulls/7/merge"),
        request(world, GITHUB, &[], "'https://github.com/team/app.git/info/refs?service=git-receive-pack'"),
        request(world, "[providers.github]\nwrite = ['team/app']", &[], &format!("{JSON} '{{\"ref\":\"refs/heads/fix\"}}' https://api.github.com/repos/team/app/git/refs")),
        request(world, GITHUB, &[], &format!("{JSON} '{{\"query\":\"mutation {{ addStar {{ a }} }}\"}}' https://api.github.com/graphql")),
        request(world, "[providers.lan]\nhosts = ['private.test']\nallow = ['* /**']", &[], "https://private.test/"),
    ]
    adding_to_a_key(world): Change::ExtendList { .. } => [
        request(world, "", &["--allow", "private.test"], "https://private.test/"),
        request(world, "[providers.anthropic]\nextra_allow = ['GET /v1/skills']", &[], "https://api.anthropic.com/v1/files"),
        request(world, "[providers.github]\nread = ['team/app']", &[], "https://api.github.com/repos/team/lib"),
        request(world, "[providers.npm]\nhosts = ['packages.test']\npackages = ['a']", &[], "https://packages.test/b"),
        request(world, "[providers.npm]\nhosts = ['packages.test']", &[], "-A npm/10.0.0 https://mirror.test/b"),
        request(world, MCP, &[], &format!("{JSON} '{{\"jsonrpc\":\"2.0\",\"method\":\"tools/call\",\"params\":{{\"name\":\"write\"}}}}' https://mcp.test/mcp")),
    ]
    starting_a_file(world): Change::PassFile => [
        Setup::run(world, None, &["-p", "anthropic"], &status("https://api.anthropic.com/v1/files")),
        Setup::run(world, None, &[], &service_and_greeting(5432)),
    ]
    reloading(world): Change::Reload => [
        Setup::serve(world, ANTHROPIC, &[], &status("https://docs.test/a")),
        Setup::serve(world, "[profiles.p]\nproviders = ['anthropic']", &["--profile", "p"], &status("-d x https://docs.test/a")),
        Setup::serve(world, &format!("{BILLING}[profiles.p]\nproviders = ['anthropic']"), &["--profile", "p"], &status("https://billing.test/v1/a")),
    ]
    using_https(world): Change::UseHttps(_) => [
        request(world, ANTHROPIC, &[], "http://api.anthropic.com/v1/models"),
        Setup::run(world, Some(GITHUB), &[], &greet("github.com", 22)),
        Setup::run(world, Some(ANTHROPIC), &[], &greet("github.com", 22)),
    ]
    reaching_a_service_of_this_machine(world): Change::UseUrl(_) => [
        Setup::run(world, None, &["--allow", "127.0.0.2:80"], &status("http://127.0.0.2:80/")),
    ]
    sending_the_placeholder(world): Change::SendPlaceholder(_) => [
        request(world, BILLING, &[], "--oauth2-bearer my-own-key https://billing.test/v1/a"),
    ]
    sending_no_credential(world): Change::SendNoCredential => [
        request(world, "[providers.npm]\nhosts = ['packages.test']\nsecret = 'env:OTHER_KEY'", &[], "--oauth2-bearer my-own-key https://packages.test/a"),
    ]
    trusting_the_session(world): Change::TrustCa => [
        request(world, OPEN_SITE, &[], "--cacert ../origin-ca.pem --capath /none https://site.test/"),
    ]
    naming_the_servers_of_mongodb(world): Change::NameServers => [
        Setup::run(world, Some("[providers.db]\nhosts = ['cluster.team.test:27017']\nmode = 'tcp'"), &[], &srv_lookup()),
    ]
}

#[test]
fn no_remedy_gives_up_a_protection_in_silence() {
    isolated(|world| {
        let said = |mut setup: Setup<'_>| setup.attempt().1;
        let ssh = said(Setup::run(world, Some(GITHUB), &[], &greet("github.com", 22)));
        assert!(ssh.contains("would go round") && !ssh.contains("\"tcp\""), "{ssh}");
        let key = said(request(world, BILLING, &[], "--oauth2-bearer my-own-key https://billing.test/v1/a"));
        assert!(key.contains("real key") && !key.contains("own_credentials"), "{key}");
        let upload = said(request(world, ANTHROPIC, &[], "-F file=@/etc/hosts https://api.anthropic.com/v1/files"));
        assert_holds(&upload, &["with your credential", "passes unread"]);
        let npm = "[providers.npm]\nhosts = ['packages.test']";
        assert_holds(&said(request(world, npm, &[], "-X PUT https://packages.test/left-pad")), &["may publish"]);
        let hopeless = said(request(world, GITHUB, &[], "-X POST https://github.com/login"));
        assert!(hopeless.contains("no added rule would allow it") && !hopeless.contains("extra_allow"), "{hopeless}");
    });
}

#[test]
fn explain_gives_the_same_remedies() {
    isolated(|world| {
        let explain = |arguments: &[&str]| world.keyweir(&[&["explain"], arguments].concat()).finish();
        assert_holds(&explain(&["GET", "https://docs.test/"]).out, &["remedy:    pass --allow docs.test\n"]);
        assert_eq!(explain(&["--allow", "localhost:8080", "GET", "http://localhost:8080/"]).code, 0);
        let local = explain(&["--allow", "127.0.0.2:11434", "GET", "http://127.0.0.2:11434/"]);
        assert_eq!(local.code, 1);
        assert_holds(&local.out, &["base_url = \"http://127.0.0.2:11434\""]);
    });
}

#[test]
fn npm_prints_why_a_host_is_refused() {
    isolated(|world| {
        world.configure(ANTHROPIC);
        assert_holds(&world.sh("curl -s https://packages.test/").ok(), &[r#"{"error":{"type":"host_not_allowed""#]);
        if have("npm") {
            let said = world.sh("npm view --registry https://packages.test left-pad").err;
            assert_holds(&said, &["no rule allows the host packages.test", "add [providers.npm] with hosts"]);
        }
    });
}

fn request<'a>(world: &'a World, file: &str, flags: &[&str], curl_arguments: &str) -> Setup<'a> {
    Setup::run(world, Some(file), flags, &status(curl_arguments))
}

/// A script that speaks no HTTP, and prints the answer.
fn greet(host: &str, port: u16) -> String {
    format!("exec 3<>/dev/tcp/{host}/{port}; printf 1 >&3; cat <&3")
}

/// Starts a service that answers `200`, unless an earlier setup has, and greets it at `db.test`.
fn service_and_greeting(port: u16) -> String {
    if let Ok(listener) = TcpListener::bind((ORIGIN, port)) {
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                stream.read_exact(&mut [0]).and_then(|()| stream.write_all(b"200")).unwrap();
            }
        });
    }
    greet("db.test", port)
}

/// Starts a server on MongoDB's port. The script makes the lookup with which `mongodb+srv://` begins.
fn srv_lookup() -> String {
    service_and_greeting(27017);
    let query = r"\0\1\1\0\0\1\0\0\0\0\0\0\010_mongodb\004_tcp\007cluster\004team\004test\0\0\041\0\1";
    format!("exec 3<>/dev/udp/127.0.0.1/53; printf '{query}' >&3; head -c 2 <&3 >/dev/null")
}
