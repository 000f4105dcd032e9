use keyweir_tests::*;

use crate::scene::*;

#[test]
fn a_run_ends_with_its_totals_and_a_remedy_for_each_refusal() {
    isolated(|world| {
        world.configure(&[ANTHROPIC, BILLING].concat());
        let requests = statuses(&[
            "https://docs.test/a",
            "https://docs.test/b",
            "https://api.openai.com/v1/models",
            "https://api.anthropic.com/v1/files/1234",
            "https://api.anthropic.com/v1/files/5678",
            "https://billing.test/v1/admin/keys",
            "-X POST https://api.anthropic.com/api/event_logging/v2/batch",
            "https://statsig.anthropic.com/v1/rgstr",
            "https://other.test/x.statsig.com/",
        ]);
        let script = format!("{}\n{requests}\nexit 3", message_with_tool(world, "web_search_20250305"));
        let done = world.sh(&script);
        let expected = r#"10 requests: 1 allowed, 9 refused
tokens: 12 in, 7 out
allowed: api.anthropic.com
stripped: web_search_20250305
telemetry that no rule allows: api.anthropic.com, statsig.anthropic.com
refused GET api.anthropic.com/v1/files/* (2×): add extra_allow = ["GET /v1/files/*"] to [providers.anthropic]
refused docs.test (2×): pass --allow docs.test
refused GET billing.test/v1/admin/keys: `deny` in [providers.billing] has "* /v1/admin/**"
refused api.openai.com: add [providers.openai] (the workload then has the use of the key in env:OPENAI_API_KEY)
refused other.test: pass --allow other.test
"#;
        assert_eq!((done.code, done.err.replace("keyweir: ", "").as_str()), (3, expected));
        assert_eq!(world.keyweir(&["audit", "--summary"]).finish().ok(), expected);
        assert_eq!(run_with(world, &["--quiet"], &script).finish().err, "");
        assert_eq!(world.sh("true").err, "");
    });
}

#[test]
fn a_workload_cannot_widen_the_advice_or_flood_the_terminal() {
    isolated(|world| {
        world.configure(ANTHROPIC);
        let said = world.sh(&status("'https://api.anthropic.com/**'")).err;
        assert!(said.contains("no rule of `anthropic` allows") && !said.contains("extra_allow"), "{said}");

        let many =
            run_with(world, &["--name", "many"], "curl -s -o /dev/null 'http://h[1-30].test/' >/dev/null").finish();
        assert_eq!(many.err.lines().count(), 14, "{}", many.err);
        assert_holds(&many.err, &["and 18 more: see `keyweir audit --summary --session many`"]);
        assert_eq!(world.keyweir(&["audit", "--summary", "--session", "many"]).finish().ok().lines().count(), 31);
    });
}

#[test]
fn connections_packets_and_failures_are_summed_up_too() {
    isolated(|world| {
        world.configure(OPEN_SITE);
        let script = "bash -c 'echo 1 >/dev/udp/db.test/9; exec 3<>/dev/tcp/db.test/5432; echo 1 >&3; cat <&3'
            curl -s https://impostor.a.site.test/";
        let remedy = r#"refused TCP to db.test:5432: add [providers.db-test-5432] with hosts = ["db.test:5432"] and mode = "tcp""#;
        assert_holds(&world.sh(script).err, &[remedy, "refused UDP to ", "failed: the TLS handshake with impostor."]);
    });
}

#[test]
fn forwarded_connections_are_counted_with_their_port() {
    isolated(|world| {
        world.configure("");
        let server = std::net::TcpListener::bind("127.0.0.1:5001").unwrap();
        std::thread::spawn(move || {
            for mut stream in server.incoming().flatten() {
                let _ = stream.shutdown(std::net::Shutdown::Write);
                let _ = std::io::copy(&mut stream, &mut std::io::sink());
            }
        });
        let script = "for _ in 1 2; do curl -sm 60 http://localhost:5001/; done; true";
        let said = run_with(world, &["--host-port", "5001"], script).finish().err;
        assert_eq!(said, "keyweir: 2 forwarded connections\nkeyweir: allowed: localhost:5001 (2×)\n");
    });
}
