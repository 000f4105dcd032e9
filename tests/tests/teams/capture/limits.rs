//! The bounds on captures: in size, in time, in memory and on the disk.

use super::*;

#[test]
fn a_long_body_passes_whole_and_its_capture_says_that_it_is_truncated() {
    isolated(|world| {
        world.origin.route("/echo", |seen| std::future::ready(reply(200, &[], seen.body)));
        world.write("home/body", "0123456789".repeat(300_000));
        let short_of_memory = "bodies = '4MiB'\n[limits]\nbody = '1MiB'\nbodies_per_session = '2MiB'";
        for (settings, note) in [("bodies = '1KiB'", "only the first 1024 of 3000000"), (short_of_memory, "memory")] {
            world.configure(&[OPEN_SITE, CAPTURE, settings].concat());
            world.sh("curl -sS -T - https://site.test/echo <body | cmp - body").ok();
            let capture = capture(world, &last_id(world));
            for body in [&capture["request"]["body"], &capture["response"]["body"]] {
                assert_eq!((&body["size"], &body["truncated"]), (&json!(3_000_000), &json!(true)));
                assert_all_in(&body["notes"].to_string(), &[note]);
            }
        }
    });
}

#[test]
fn the_oldest_captures_make_room_within_keep_size() {
    isolated(|world| {
        world.configure(&format!("{OPEN_SITE}{CAPTURE}bodies = '64KiB'\nkeep_size = '256KiB'"));
        world.write("home/body", "x".repeat(50_000));
        for _ in 0..2 {
            world.sh("curl -s --data-binary @body 'https://site.test/[1-8]'").ok();
            assert!((100_000..=256 << 10).contains(&files(world).iter().sum::<u64>()), "{:?}", files(world));
        }
        let first = world.record(json!({ "event": "request" }));
        assert_all_in(&show(world, first["id"].as_str().unwrap()), &["removed for `keep_size`"]);
        assert_eq!(capture(world, &last_id(world))["request"]["body"]["size"], 50_000);
    });
}

#[test]
fn captures_expire_also_after_the_table_is_removed_or_its_time_is_shortened() {
    isolated(|world| {
        let until_gone = || until("the captures to go", || files(world).is_empty().then_some(()));
        world.configure(&format!("{OPEN_SITE}{CAPTURE}keep_for = '3s'"));
        world.sh("curl -s https://site.test/").ok();
        assert_eq!(files(world).len(), 1);
        let _gateway = serve(world, OPEN_SITE);
        until_gone();
        assert_all_in(&show(world, &last_id(world)), &["its capture expired at"]);

        let reload = |settings: &str| {
            configure(world, &[OPEN_SITE, CAPTURE, settings].concat());
            world.keyweir(&["reload"]).finish().ok();
        };
        reload("");
        Api::local(world).create(json!({ "name": "task" })).verdict("https://site.test/");
        assert_eq!(capture(world, &last_id(world))["response"]["status"], 200);
        reload("keep_for = '1ms'");
        until_gone();
    });
}

#[test]
fn a_full_disk_costs_captures_and_no_request() {
    isolated(|world| {
        let mount = "mkdir -p ../state/captures && mount -t tmpfs -o size=256k,mode=700 none ../state/captures";
        world.command("sh").args(["-c", mount]).finish().ok();
        let gateway = serve(world, &[OPEN_SITE, CAPTURE].concat());
        let (api, _) = (Api::local(world), world.write("home/body", "x".repeat(300_000)));
        let task = api.create(json!({ "name": "task" }));
        assert_eq!(task.verdict("--data-binary @body https://site.test/"), "200");
        assert_all_in(&show(world, &last_id(world)), &["could not be written", "Got: 200"]);
        until("the warning", || gateway.log().contains("captures are being lost").then_some(()));
        assert_all_in(api.get("/metrics").as_str().unwrap(), &["capture_lost_parts_total 1\n", "held_body_bytes 0\n"]);
        drop(gateway);
        world.command("umount").args(["-l", "../state/captures"]).finish().ok();
    });
}

#[test]
fn a_stalled_writer_holds_up_no_request_and_its_memory_is_counted() {
    isolated(|world| {
        if !have("sqlite3") {
            return;
        }
        let _gateway = serve(world, &[OPEN_SITE, CAPTURE].concat());
        let (api, _) = (Api::local(world), world.write("home/body", "x".repeat(300_000)));
        let task = api.create(json!({ "name": "task" }));
        // The writer has to store its key first, and waits for this lock.
        let mut lock = world.command("sqlite3").arg("../state/state.db").background();
        lock.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(b".timeout 9000\nBEGIN IMMEDIATE;\n.shell touch locked\n")
            .unwrap();
        until("the lock", || world.path("home/locked").exists().then_some(()));
        assert_eq!(task.verdict("--data-binary @body https://site.test/"), "200");
        let metrics = api.get("/metrics");
        let held = metrics.as_str().unwrap().lines().find_map(|line| line.strip_prefix("keyweir_held_body_bytes "));
        assert!(held.unwrap().parse::<u64>().unwrap() >= 300_000 && files(world).is_empty(), "{held:?}");
    });
}

#[test]
fn settings_that_cannot_work_are_named() {
    isolated(|world| {
        for (setting, why) in [
            ("keep_for = '0s'", "zero would keep nothing"),
            ("readers = ['metrics']", "sees no session"),
            ("keep_size = '1KiB'", "at least 64KiB"),
            ("keep_size = '1MiB'", "`bodies` has no effect past"),
        ] {
            world.configure(&[OPEN_SITE, CAPTURE, setting].concat());
            let done = world.keyweir(&["check", "-c", "../keyweir.toml"]).finish();
            assert!(done.code == 1 && [&*done.out, &done.err].concat().contains(why), "{done:?}");
        }
    });
}
