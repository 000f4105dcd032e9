//! Logging in: the workload to the gateway, and the gateway to the server.

use keyweir_tests::{Finish, OTHER_KEY, assert_has, isolated};
use serde_json::json;

use crate::{DB, PSQL, psql, refusals, start};

#[test]
fn the_workload_logs_in_with_a_placeholder_to_a_listed_database_alone() {
    isolated(|world| {
        let server = start(world);
        world.configure(DB);
        let mut workload = world.workload();
        let who = format!("{PSQL} -c 'select current_user, ssl from pg_stat_ssl where pid = pg_backend_pid()'");
        for tls in ["disable", "require", "verify-full PGSSLROOTCERT=$SSL_CERT_FILE"] {
            assert_eq!(workload.sh(&format!("PGSSLMODE={tls} {who}")).ok(), "agent|t\n");
        }
        let settings =
            format!("PGOPTIONS='-c work_mem=5MB --search-path=a,\\ b' {PSQL} -c 'show work_mem' -c 'show search_path'");
        assert_eq!(workload.sh(&settings).ok(), "5MB\na, b\n");

        // While the server started, it may have turned away the look at whether it is ready.
        let logged = server.log().len();
        for (variable, saying) in [
            ("PGPASSWORD=guess", "not this session's placeholder"),
            ("PGDATABASE=postgres", "does not list \"postgres\""),
            ("PGOPTIONS='-c role=postgres'", "change of role"),
            ("PGOPTIONS='-c user=postgres'", "may only give settings"),
            ("PGCLIENTENCODING=SJIS", "client_encoding"),
        ] {
            assert_has(&workload.sh(&format!("{variable} {who}")).err, saying);
        }
        assert_has(&workload.sh(&format!("{PSQL} replication=database -c IDENTIFY_SYSTEM")).err, "replication");
        assert!(!server.log()[logged..].contains("FATAL"), "a refused login reached the server: {}", server.log());

        let unlisted = world.record(json!({ "rule": "databases", "method": "SQL", "path": "/postgres" }));
        assert_has(unlisted["remedy"].as_str().unwrap(), r#"add "postgres" to `databases`"#);
        world.record(json!({ "statements": ["login"], "decision": "allow", "credential": "db", "tls": true }));
    });
}

#[test]
fn the_role_may_have_another_name_than_the_login() {
    isolated(|world| {
        // The server cuts a name at 63 bytes. A pooler gives other names too.
        let (server, role) = (start(world), "r".repeat(63));
        server.sql("app", &format!("alter role agent rename to {role}"));
        world.configure(&DB.replace("user = 'agent'", &format!("user = '{role}.project'")));
        assert_eq!(psql(world, "discard all; select session_user;").ok(), format!("{role}\n"));
    });
}

#[test]
fn a_mistake_in_a_databases_provider_is_named() {
    isolated(|world| {
        for (provider, saying) in [
            (format!("{DB}statements = ['select', 'copy']"), "COPY TO is \"select\""),
            (format!("{DB}statements = ['read']"), "the kinds of statement are select, insert"),
            (format!("{DB}statements = []"), "it allows nothing"),
            (DB.replace("['app']", "['*']"), "exact name"),
            (DB.replace("env = ['PGPASSWORD']", ""), "name the placeholder's variable"),
        ] {
            world.configure(&provider);
            assert_has(&world.keyweir(&["check", "-c", "../keyweir.toml"]).finish().err, saying);
        }
    });
}

#[test]
fn the_password_is_proved_by_scram_over_verified_tls_or_not_at_all() {
    isolated(|world| {
        let mut server = start(world);
        let failure = |provider: &str| {
            world.configure(provider);
            psql(world, "select 1").err
        };
        assert_has(&failure(&DB.replace("db.test", "other.test")), "TLS handshake with other.test failed");
        assert_has(&failure(&DB.replace("OTHER_KEY", "ANTHROPIC_API_KEY")), "does not accept the password");
        assert_has(&failure(&format!("{DB}tls = 'off'")), "no encryption");

        server.set("ssl", "off");
        server.set_logins("host app all all scram-sha-256\nhost postgres all all password");
        server.restart();
        assert_has(&failure(DB), "does not offer TLS");
        assert_has(&failure(&format!("{DB}tls = 'off'").replace("'app'", "'postgres'")), "the password was not sent");
        world.configure(&format!("{DB}tls = 'off'"));
        assert_eq!(psql(world, "select current_user").ok(), "agent\n");
    });
}

#[test]
fn no_database_password_and_no_literal_is_found_anywhere() {
    isolated(|world| {
        let server = start(world);
        server.sql(
            "app",
            &format!("create view kept as select '{OTHER_KEY}' as password; grant select on kept to agent"),
        );
        world.configure(&format!("{DB}[capture]\nbodies = '1MiB'"));
        world.write(
            "home/script.sql",
            "select 'LITERAL', password from kept;
             select password::int from kept;
             select 'LITERAL'::int;
             select 1 'LITERAL';
             alter user agent password 'LITERAL';
             do $$ begin raise exception 'LITERAL'; end $$;
             select 'LITERAL",
        );
        let done = world.sh(&format!(
            "env; {PSQL} -f script.sql; PGOPTIONS='-c work_mem=LITERAL' {PSQL} -c ''; PGPASSWORD=LITERAL {PSQL} -c ''"
        ));
        assert_has(&done.out, "LITERAL|");
        assert_has(&done.err, "42601: keyweir: the statement cannot be checked");
        assert_has(&done.err, "syntax error at or near \"'LITERAL'\"");
        assert_has(&done.err, "invalid value for parameter \"work_mem\"");
        assert!(!format!("{done:?}").contains(OTHER_KEY), "{done:?}");
        assert!(refusals(world).len() >= 4);

        let mut search = world.command("grep");
        let found = search.args(["-rlF", "-e", "LITERAL", "-e", OTHER_KEY]).arg(world.path("state")).finish();
        assert_eq!((found.code, found.out.as_str()), (1, ""));
    });
}
